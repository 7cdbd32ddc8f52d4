#pragma once

#include "backend/cuda/launchers.h"
#include "backend/gpu.h"

namespace tandem::cuda {

// A back end that lets collectives join its stream.
class QueuedBackend : public Backend {
 public:
  [[nodiscard]] virtual Queue queue() const = 0;
};

std::unique_ptr<QueuedBackend> make_backend(int device, const GpuOptions& options);

}  // namespace tandem::cuda
