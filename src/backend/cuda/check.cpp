#include "backend/cuda/check.h"

#include "base/error.h"

namespace tandem::cuda {

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  const char* advice = "check `nvidia-smi`, or run with --device cpu";
  if (status == cudaErrorMemoryAllocation) advice = "free GPU memory or lower --mem-fraction-static";
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorUnsupportedPtxVersion) {
    advice = "build on this machine with ./run.sh, or update the driver";
  }
  fail("the GPU failed at {}: {}; {}", doing, cudaGetErrorString(status), advice);
}

void require(bool holds, const char* invariant) { ensure(holds, invariant); }

}  // namespace tandem::cuda
