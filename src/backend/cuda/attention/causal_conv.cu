#include "backend/cuda/device.cuh"

namespace tandem::cuda {
namespace {

constexpr int kThreads = 128;

// Grid y runs over runs of rows, which read much the same inputs, and x over channels. A thread takes four of those.
__global__ void __launch_bounds__(kThreads) conv_kernel(Step step, CausalConv conv, int run_rows, Rows out) {
  const int channel = 4 * (blockIdx.x * kThreads + threadIdx.x);
  await_earlier_kernels();
  if (channel >= out.width) return;
#pragma unroll 2
  for (int index = blockIdx.y * run_rows; index < min((blockIdx.y + 1) * run_rows, out.count); ++index) {
    const StepToken token = step.tokens[index];
    float4 sum{};
#pragma unroll 4
    for (int tap = 0; tap * conv.dilation <= conv.reach(token); ++tap) {
      const float4 x = quad_at(conv.inputs.row<const float>(token, index, tap * conv.dilation), channel);
      sum = add_times(sum, 1, times(x, quad_at(conv.weights, tap * conv.channels + channel)));
    }
    sum = times(sum, {fast_sigmoid(sum.x), fast_sigmoid(sum.y), fast_sigmoid(sum.z), fast_sigmoid(sum.w)});
    float4& target = quad_at(out.row(index), channel);
    target = conv.adds ? add_times(target, 1, sum) : sum;
  }
}

}  // namespace

void causal_conv(Queue queue, const Step& step, const CausalConv& conv, Rows out) {
  require(vectorizable(out) && reinterpret_cast<uintptr_t>(conv.inputs.fresh) % 16 == 0 &&
              conv.inputs.fresh_stride % 16 == 0,
          "rows of a convolution are aligned");
  const int run_rows = out.count > kShortStepRows ? 16 : 1;
  launch("a causal convolution", conv_kernel, queue,
         dim3(ceil_div(out.width, 4 * kThreads), ceil_div(out.count, run_rows)), kThreads, 0, step, conv, run_rows,
         out);
}

}  // namespace tandem::cuda
