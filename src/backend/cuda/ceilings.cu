#include "backend/cuda/tensor_cores.cuh"

namespace tandem::cuda {
namespace {

constexpr int kBurstRounds = 1 << 14;
constexpr int kBurstChains = 8;

// Reads `count` vectors once, to measure memory bandwidth. Like burst_kernel, it stores a result in an unlikely case,
// so that the compiler cannot remove its work.
__global__ void read_kernel(const uint4* memory, size_t count, uint32_t* sink) {
  await_earlier_kernels();
  uint32_t sum = 0;
#pragma unroll 4
  for (size_t i = blockIdx.x * size_t{blockDim.x} + threadIdx.x; i < count; i += size_t{gridDim.x} * blockDim.x) {
    const uint4 value = memory[i];
    sum += value.x ^ value.y ^ value.z ^ value.w;
  }
  if (sum == 0x12345) *sink = sum;
}

// Measures the BF16 rate of the tensor cores. It touches no memory, and runs independent chains of mma so that none
// waits for its own result.
__global__ void burst_kernel(float* sink) {
  await_earlier_kernels();
  float sums[kBurstChains][4];
  for (int i = 0; i < kBurstChains * 4; ++i) sums[i / 4][i % 4] = i;
  const uint32_t operand = pack_bf16(sinf(threadIdx.x), cosf(threadIdx.x));
  for (int round = 0; round < kBurstRounds; ++round) {
#pragma unroll
    for (auto& sum : sums) mma(sum, {operand, ~operand << 1 >> 2, operand >> 1, operand}, operand, operand >> 1);
  }
  float total = 0;
  for (const auto& sum : sums) total += sum[0] + sum[1] + sum[2] + sum[3];
  if (total == 0.12345F) *sink = total;
}

}  // namespace

ComputeCapability compiled_capability() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, read_kernel), "loading kernels");
  return {attributes.ptxVersion / 10, attributes.ptxVersion % 10};
}

void read_memory(Queue queue, const std::byte* memory, size_t bytes) {
  auto* sink = queue.take<uint32_t>(1);
  launch("reading memory", read_kernel, queue, 16 * queue.multiprocessors, 1024, 0,
         reinterpret_cast<const uint4*>(memory), bytes / sizeof(uint4), sink);
}

double burst(Queue queue) {
  constexpr int kWarps = 16;
  auto* sink = queue.take<float>(1);
  launch("timing tensor cores", burst_kernel, queue, queue.multiprocessors, kWarps * kWarp, 0, sink);
  return 2.0 * 16 * 8 * 16 * kBurstRounds * kBurstChains * kWarps * queue.multiprocessors;
}

}  // namespace tandem::cuda
