#pragma once

#include <array>

#include "backend/backend.h"
#include "backend/cuda/handles.h"

namespace tandem::cuda {

// Uploads from RAM that is not pinned, through a few pinned buffers: one is filled while another crosses PCIe.
//
// cudaMemcpyAsync would stage such RAM by itself, but on the caller's thread, which has experts to compute meanwhile.
// Here a thread of the driver fills the buffers, in stream order, so the caller only queues the work.
class UploadStager {
 public:
  UploadStager(Backend& memory, int device);

  // Queues the copy on `stream`. Its source must stay as it is until the stream has got there.
  void upload(const Copy& copy, cudaStream_t stream);

 private:
  struct Stage {
    Buffer memory;
    Owned<cudaEvent_t> filled = make_event();
    Owned<cudaEvent_t> sent = make_event();
  };

  Owned<cudaStream_t> fill_stream_;
  std::array<Stage, 3> stages_;
  size_t turn_ = 0;
};

}  // namespace tandem::cuda
