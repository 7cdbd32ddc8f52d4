#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "base/thread_pool.h"

namespace tandem {

// Its operations finish before they return, and take any host memory.
std::unique_ptr<Backend> make_cpu_backend(ThreadPool& pool, const cpu::Kernels& kernels);
// What it takes beside its buffers, at most.
size_t cpu_scratch_bytes(const StepLimits& limits);
// The part of that for experts, which are all that it computes beside a GPU.
size_t cpu_expert_scratch_bytes(const StepLimits& limits);

}  // namespace tandem
