#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

namespace tandem::cuda {

// Throws an Error that says what the GPU was `doing`. Defined out of line to keep fmt away from nvcc.
void check(cudaError_t status, const char* doing);

// Throws for what only a bug in Tandem can break.
void require(bool holds, const char* invariant);

}  // namespace tandem::cuda
