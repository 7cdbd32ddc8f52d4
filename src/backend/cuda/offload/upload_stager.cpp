#include "backend/cuda/offload/upload_stager.h"

#include <algorithm>
#include <cstring>
#include <memory>

#include "base/topology.h"

namespace tandem::cuda {
namespace {

constexpr size_t kStageBytes = size_t{8} << 20;

// Takes ownership of a Copy.
void CUDART_CB fill_stage(void* argument) {
  // The driver's thread may have inherited the processor of a pinned worker, which is busy.
  [[maybe_unused]] static thread_local const bool unpinned = (unpin_current_thread(), true);
  const std::unique_ptr<Copy> copy(static_cast<Copy*>(argument));
  std::memcpy(copy->destination, copy->source, copy->bytes);
}

}  // namespace

UploadStager::UploadStager(Backend& memory, int device) : fill_stream_(make_stream(device)) {
  for (Stage& stage : stages_) stage.memory = memory.allocate_mapped(kStageBytes);
}

void UploadStager::upload(const Copy& copy, cudaStream_t stream) {
  constexpr const char* kStaging = "staging an upload";
  for (size_t done = 0; done < copy.bytes; done += kStageBytes) {
    const Stage& stage = stages_[turn_++ % stages_.size()];
    const size_t bytes = std::min(kStageBytes, copy.bytes - done);
    check(cudaStreamWaitEvent(fill_stream_.get(), stage.sent.get()), kStaging);
    auto* fill = new Copy{stage.memory.get(), static_cast<const std::byte*>(copy.source) + done, bytes};
    check(cudaLaunchHostFunc(fill_stream_.get(), fill_stage, fill), kStaging);
    check(cudaEventRecord(stage.filled.get(), fill_stream_.get()), kStaging);

    check(cudaStreamWaitEvent(stream, stage.filled.get()), kStaging);
    check(cudaMemcpyAsync(static_cast<std::byte*>(copy.destination) + done, stage.memory.get(), bytes,
                          cudaMemcpyHostToDevice, stream),
          kStaging);
    check(cudaEventRecord(stage.sent.get(), stream), kStaging);
  }
}

}  // namespace tandem::cuda
