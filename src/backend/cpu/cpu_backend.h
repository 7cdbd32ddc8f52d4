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

}  // namespace tandem
