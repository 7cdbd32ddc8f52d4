#pragma once

#include <span>

#include "backend/ops/moe.h"
#include "backend/views.h"
#include "base/memory.h"

namespace tandem {

struct UploadProgress {
  double finished_bytes = 0;  // since the last report
  double seconds = 0;         // that those took
  double pending_bytes = 0;
};

// Moves experts' weights from RAM to a GPU, at the same time as the GPU computes. Prefill and the expert cache use
// upload(), and decode steps use start_fetch(). The back end owns it, and callers own all sources and destinations.
class H2dLink {
 public:
  static constexpr int kLanes = 11;

  virtual ~H2dLink() = default;

  // Pins RAM for as long as the result lives, or returns null if the system refuses. The result is the address at which
  // kernels see it, which under WSL2 is not `memory`. Copies go on using `memory`. Safe from many threads at once.
  virtual Buffer pin(std::byte* memory, size_t bytes) = 0;
  // Must come before any upload from RAM that is not pinned, and outside a step, as it allocates.
  virtual void enable_staging() = 0;

  // Queues copies for the copy engine, in order of call. They cannot be part of a graph.
  //
  // A lane guards one destination buffer, like a lock between the upload and the kernels. An upload waits for the
  // operations that came before the lane's last release(). Operations after acquire() wait for the upload.
  virtual void upload(int lane, std::span<const Copy> copies) = 0;
  // The same from the GPU to pinned RAM. The link carries both ways at once.
  virtual void download(int lane, std::span<const Copy> copies) = 0;
  virtual void acquire(int lane) = 0;
  virtual void release(int lane) = 0;
  [[nodiscard]] virtual bool has_arrived(int lane) const = 0;
  virtual UploadProgress progress() = 0;

  // By a kernel, which needs no help from the host and so can be replayed. Fetches are a branch, as in
  // Backend::mark(). They run in order of call, and operations after join_fetch() wait for them all.
  virtual void mark_fetch() = 0;
  virtual void start_fetch(const TailFetch& fetch) = 0;
  virtual void join_fetch() = 0;
};

}  // namespace tandem
