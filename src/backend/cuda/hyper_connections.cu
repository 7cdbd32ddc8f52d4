// DeepSeek-V4's hyper-connections, in FP32. Each token has four residuals, side by side in one row.

#include "backend/cuda/tensor_cores.cuh"

namespace tandem::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kWarpOutputs = kHyperMixes / kWarps;
constexpr int kLaneVectors = 4;
constexpr int kChunkColumns = kLaneVectors * 4 * kWarp;
constexpr int kTileTokens = 16;
constexpr int kSums = kHyperMixes + 1;  // the projections, then the sum of squares

__device__ __forceinline__ float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

// The first half of hc_pre(): multiplies `residuals`, [tokens, kResiduals * hidden], by the small projection that
// gives the mixing weights. Grid x runs over tiles of 16 tokens, and y over chunks of 512 columns, whose weights stay
// in registers. `partials` is [token, kSums, chunk], and collapse_kernel adds up the chunks.
__global__ void __launch_bounds__(kWarps* kWarp)
    project_kernel(HyperConnection connection, Rows residuals, float* partials) {
  __shared__ float4 tile[kTileTokens][kChunkColumns / 4];
  const auto load = [&](const float* row, int i) {
    const int column = blockIdx.y * kChunkColumns + (i * kWarp + lane_index()) * 4;
    return column < residuals.width ? *reinterpret_cast<const float4*>(row + column) : float4{};
  };
  float4 weights[kWarpOutputs][kLaneVectors];
#pragma unroll
  for (int o = 0; o < kWarpOutputs; ++o) {
    const size_t output = min(warp_index() * kWarpOutputs + o, connection.outputs - 1);
#pragma unroll
    for (int i = 0; i < kLaneVectors; ++i) weights[o][i] = load(connection.projection + output * residuals.width, i);
  }
  await_earlier_kernels();
  const int first = blockIdx.x * kTileTokens;
  const int end = min(first + kTileTokens, residuals.count);
  const int vector = threadIdx.x % (kChunkColumns / 4);
  const int column = blockIdx.y * kChunkColumns + 4 * vector;
  for (int token = first + threadIdx.x / (kChunkColumns / 4); token < end; token += 4 * blockDim.x / kChunkColumns) {
    copy_async(&tile[token - first][vector], residuals.row(token) + min(column, residuals.width - 4),
               column < residuals.width);
  }
  await_copies();
  __syncthreads();
#pragma unroll 2
  for (int token = first; token < end; ++token) {
    float sums[kWarpOutputs] = {};
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kLaneVectors; ++i) {
      const float4 x = tile[token - first][i * kWarp + lane_index()];
      squares += dot(x, x);
#pragma unroll
      for (int o = 0; o < kWarpOutputs; ++o) sums[o] += dot(weights[o][i], x);
    }
    const auto store = [&](int output, float part) {
      const float sum = warp_reduce(part, Sum{});
      if (lane_index() == 0) partials[(static_cast<size_t>(token) * kSums + output) * gridDim.y + blockIdx.y] = sum;
    };
#pragma unroll
    for (int o = 0; o < kWarpOutputs; ++o) store(warp_index() * kWarpOutputs + o, sums[o]);
    if (warp_index() == 0) store(kHyperMixes, squares);
  }
}

// Makes a 4 x 4 matrix nearly doubly stochastic. Each lane brings the cell [lane / 4 % 4, lane % 4], and gets it back.
__device__ float sinkhorn(float cell, int iterations, float epsilon) {
  cell = expf(cell - warp_reduce<kResiduals>(cell, Max{}));
  cell = cell / warp_reduce<kResiduals>(cell, Sum{}) + epsilon;
  for (int iteration = 0; iteration < iterations; ++iteration) {
    if (iteration > 0) cell = __fdividef(cell, warp_reduce<kResiduals>(cell, Sum{}) + epsilon);
    float column = cell + __shfl_xor_sync(kAllLanes, cell, kResiduals);
    column += __shfl_xor_sync(kAllLanes, column, 2 * kResiduals);
    cell = __fdividef(cell, column + epsilon);
  }
  return cell;
}

// The second half, with a block for each token. It turns the partial sums into `mixes`, [tokens, kHyperMixes], and
// writes the residuals' weighted sum, RMS-normalised, to `out`, [tokens, hidden]. Warp 0 runs the Sinkhorn steps while
// the others sum, as only expand_kernel needs their result.
__global__ void __launch_bounds__(1024) collapse_kernel(HyperConnection connection, Rows residuals,
                                                        const float* partials, int chunks, Rows mixes, Rows out) {
  __shared__ float sums[kSums];
  __shared__ float mix[kHyperMixes];
  if (blockIdx.x == 0) {
    prefetch(connection.base, connection.outputs);
    prefetch(connection.scale, 1);
    prefetch(connection.norm_weight, out.width);
  }
  await_earlier_kernels();
  for (int output = warp_index(); output < kSums; output += blockDim.x / kWarp) {
    float sum = 0;
    for (int chunk = lane_index(); chunk < chunks; chunk += kWarp) {
      sum += partials[(static_cast<size_t>(blockIdx.x) * kSums + output) * chunks + chunk];
    }
    sum = warp_reduce(sum, Sum{});
    if (lane_index() == 0) sums[output] = sum;
  }
  __syncthreads();
  if (threadIdx.x < connection.outputs) {
    const float factor = rsqrtf(sums[kHyperMixes] / residuals.width + connection.norm_epsilon);
    mix[threadIdx.x] = connection.mix(threadIdx.x, sums[threadIdx.x] * factor);
    if (threadIdx.x < 2 * kResiduals) mixes.row(blockIdx.x)[threadIdx.x] = mix[threadIdx.x];
  }
  __syncthreads();

  float* row = out.row(blockIdx.x);
  float squares = 0;
  if (warp_index() > 0) {
#pragma unroll 2
    for (int i = (threadIdx.x - kWarp) * 4; i < out.width; i += (blockDim.x - kWarp) * 4) {
      float4 sum{};
#pragma unroll
      for (int s = 0; s < kResiduals; ++s) {
        const float4 x = *reinterpret_cast<const float4*>(residuals.row(blockIdx.x) + s * out.width + i);
        sum = {sum.x + mix[s] * x.x, sum.y + mix[s] * x.y, sum.z + mix[s] * x.z, sum.w + mix[s] * x.w};
      }
      *reinterpret_cast<float4*>(row + i) = sum;
      squares += dot(sum, sum);
    }
  } else if (connection.outputs == kHyperMixes) {
    const int cell = 2 * kResiduals + lane_index() % (kResiduals * kResiduals);
    const float value = sinkhorn(mix[cell], connection.sinkhorn_iterations, connection.mix_epsilon);
    if (lane_index() < kResiduals * kResiduals) mixes.row(blockIdx.x)[cell] = value;
  }
  const float factor = rsqrtf(block_reduce(squares, Sum{}) / out.width + connection.norm_epsilon);
#pragma unroll 4
  for (int i = threadIdx.x; i < out.width; i += blockDim.x) row[i] = row[i] * factor * connection.norm_weight[i];
}

// The residual update: mixes the residuals with each other and adds `block_output`, [tokens, hidden], in place. A
// thread takes one channel of all four residuals of one token.
__global__ void expand_kernel(Rows residuals, Rows mixes, Rows block_output) {
  await_earlier_kernels();
  const int channel = blockIdx.y * blockDim.x + threadIdx.x;
  if (channel >= block_output.width) return;
  float mix[kHyperMixes];
#pragma unroll
  for (int i = kResiduals; i < kHyperMixes; ++i) mix[i] = mixes.row(blockIdx.x)[i];
  expand_channel(residuals.row(blockIdx.x) + channel, block_output.width, mix, block_output.row(blockIdx.x)[channel]);
}

}  // namespace

void hc_pre(Queue queue, const HyperConnection& connection, Rows residuals, Rows mixes, Rows out) {
  require(vectorizable(residuals) && vectorizable(out), "residuals are aligned");
  const int chunks = ceil_div(residuals.width, kChunkColumns);
  auto* partials = queue.take<float>(static_cast<size_t>(residuals.count) * kSums * chunks);
  launch("projecting residuals", project_kernel, queue, dim3(ceil_div(residuals.count, kTileTokens), chunks),
         kWarps * kWarp, 0, connection, residuals, partials);
  launch("collapsing residuals", collapse_kernel, queue, residuals.count,
         residuals.count < queue.multiprocessors ? 1024 : 256, 0, connection, residuals, partials, chunks, mixes, out);
}

void hc_post(Queue queue, Rows residuals, Rows mixes, Rows block_output) {
  launch("expanding residuals", expand_kernel, queue, dim3(residuals.count, ceil_div(block_output.width, 256)), 256, 0,
         residuals, mixes, block_output);
}

}  // namespace tandem::cuda
