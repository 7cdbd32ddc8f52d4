#pragma once

#include <span>

#include "backend/cuda/cuda_backend.h"

namespace tandem::cuda {

// Loads NCCL, and says why that failed if it did.
std::optional<std::string> nccl_obstacle();
// The ranks are on different GPUs. Throws if NCCL fails to start within `seconds`.
std::unique_ptr<Collectives> make_nccl_collectives(std::span<QueuedBackend* const> ranks, double seconds);

// Through pinned RAM, which needs neither a library nor peer access.
std::unique_ptr<Collectives> make_staged_collectives(std::span<QueuedBackend* const> ranks);

}  // namespace tandem::cuda
