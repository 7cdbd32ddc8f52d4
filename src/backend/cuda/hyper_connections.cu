// DeepSeek-V4's hyper-connections and the gates of n-gram tables, in FP32. Each token has four residuals, side by side
// in one row.

#include "backend/cuda/row_norm.cuh"

namespace tandem::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kWarpOutputs = kHyperMixes / kWarps;
constexpr int kChunkChannels = 4 * kWarp;
constexpr int kMostTileTokens = 16;
constexpr int kSums = kHyperMixes + 1;  // the projections, then the sum of squares

// Each eight lanes get the warp's sum of one of the four.
__device__ __forceinline__ float reduce_four(float a, float b, float c, float d) {
  const auto fold = [](float low, float high, int distance) {
    const bool upper = (lane_index() & distance) != 0;
    return (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, distance);
  };
  return warp_reduce<8>(fold(fold(a, c, 16), fold(b, d, 16), 8), Sum{});
}

// Four channels of a token's residuals take in a block's output.
__device__ __forceinline__ void expand(float4 (&quads)[kResiduals], const float* mixes, float4 output) {
  const float4 old[] = {quads[0], quads[1], quads[2], quads[3]};
#pragma unroll
  for (int from = -1; from < kResiduals; ++from) {
    const float4 to = quad_at(mixes, (2 + from) * kResiduals);
    const float weights[] = {to.x, to.y, to.z, to.w};
#pragma unroll
    for (int i = 0; i < kResiduals; ++i)
      quads[i] = from < 0 ? add_times({}, weights[i], output) : add_times(quads[i], weights[i], old[max(from, 0)]);
  }
}

// The first half of mix_residuals(): updates the residuals, and multiplies them by the small projection that gives the
// next mixes. The blocks of grid x take tiles of tokens in turn. Grid y runs over chunks of 128 channels, whose weights
// stay in registers. `partials` is [token, kSums, chunk]. `earlier_pre` is optional, and keeps each token's pre.
__global__ void __launch_bounds__(kWarps* kWarp, 2)
    project_kernel(Rows block_output, HyperConnection connection, Rows residuals, Rows mixes, int tile_tokens,
                   float* partials, float4* earlier_pre) {
  __shared__ float4 tile[kMostTileTokens][kResiduals][kWarp];
  const int hidden = residuals.width / kResiduals;
  const bool inside = blockIdx.y * kChunkChannels + 4 * lane_index() < hidden;
  const int channel = min(blockIdx.y * kChunkChannels + 4 * lane_index(), hidden - 4);
  float4 weights[kWarpOutputs][kResiduals];
#pragma unroll
  for (int o = 0; o < kWarpOutputs; ++o) {
    const size_t output = min(warp_index() * kWarpOutputs + o, connection.outputs - 1);
#pragma unroll
    for (int i = 0; i < kResiduals; ++i)
      weights[o][i] = connection.outputs > 0
                          ? quad_at(connection.projection + output * residuals.width, i * hidden + channel)
                          : float4{};
  }
  await_earlier_kernels();

  for (int first = blockIdx.x * tile_tokens; first < residuals.count; first += gridDim.x * tile_tokens) {
    const int end = min(first + tile_tokens, residuals.count);
#pragma unroll 1
    for (int token = first + warp_index(); token < end; token += kWarps) {
      float4 quads[kResiduals];
#pragma unroll
      for (int i = 0; i < kResiduals; ++i) quads[i] = quad_at(residuals.row(token), i * hidden + channel);
      if (block_output.data != nullptr) expand(quads, mixes.row(token), quad_at(block_output.row(token), channel));
      if (earlier_pre != nullptr && blockIdx.y == 0 && lane_index() == 0)
        earlier_pre[token] = quad_at(mixes.row(token), 0);
      __syncwarp();  // lanes beyond the row have read their neighbour's channels
#pragma unroll
      for (int i = 0; i < kResiduals; ++i) {
        if (inside && block_output.data != nullptr) quad_at(residuals.row(token), i * hidden + channel) = quads[i];
        tile[token - first][i][lane_index()] = inside ? quads[i] : float4{};
      }
    }
    __syncthreads();
#pragma unroll 1
    for (int token = first; token < end; ++token) {
      float sums[kWarpOutputs] = {};
      float squares = 0;
#pragma unroll
      for (int i = 0; i < kResiduals; ++i) {
        const float4 x = tile[token - first][i][lane_index()];
        squares += dot(x, x);
#pragma unroll
        for (int o = 0; o < kWarpOutputs; ++o) sums[o] += dot(weights[o][i], x);
      }
      const float sum = reduce_four(sums[0], sums[1], sums[2], squares);
      const int which = lane_index() / 8;
      const int output = which < kWarpOutputs ? warp_index() * kWarpOutputs + which : kHyperMixes;
      if (lane_index() % 8 == 0 && (which < kWarpOutputs || warp_index() == 0))
        partials[(static_cast<size_t>(token) * kSums + output) * gridDim.y + blockIdx.y] = sum;
    }
    __syncthreads();
  }
}

// Makes a 4 x 4 matrix nearly doubly stochastic. Its cells stay as they are until the end, and the steps change only
// what each row and each column is divided by.
__device__ void sinkhorn(const float* logits, int iterations, float epsilon, float* out) {
  float cells[kResiduals][kResiduals];
#pragma unroll
  for (int i = 0; i < kResiduals; ++i) {
    const float4 row = quad_at(logits, i * kResiduals);
    const float peak = fmaxf(fmaxf(row.x, row.y), fmaxf(row.z, row.w));
    const float raised[] = {__expf(row.x - peak), __expf(row.y - peak), __expf(row.z - peak), __expf(row.w - peak)};
    const float total = raised[0] + raised[1] + raised[2] + raised[3];
#pragma unroll
    for (int j = 0; j < kResiduals; ++j) cells[i][j] = __fdividef(raised[j], total) + epsilon;
  }
  float divisors[2][kResiduals] = {{1, 1, 1, 1}, {1, 1, 1, 1}};  // of the rows, and of the columns
  float factors[2][kResiduals] = {{1, 1, 1, 1}, {1, 1, 1, 1}};
  const auto normalize = [&](int side) {
#pragma unroll
    for (int i = 0; i < kResiduals; ++i) {
      float& divisor = divisors[side][i];
      divisor *= epsilon;
#pragma unroll
      for (int j = 0; j < kResiduals; ++j) divisor += (side == 0 ? cells[i][j] : cells[j][i]) * factors[1 - side][j];
      asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(factors[side][i]) : "f"(divisor));
    }
  };
  normalize(1);
#pragma unroll 1
  for (int iteration = 1; iteration < iterations; ++iteration) {
    normalize(0);
    normalize(1);
  }
#pragma unroll
  for (int i = 0; i < kResiduals * kResiduals; ++i)
    out[i] = cells[i / kResiduals][i % kResiduals] * factors[0][i / kResiduals] * factors[1][i % kResiduals];
}

// The second half. Grid x runs over tokens. The first block of grid y writes the residuals' weighted sum, normalised,
// to `out`. Any second one writes the mixes for the block's output, whose Sinkhorn steps take as long.
__global__ void __launch_bounds__(RowNorm::kMostThreads)
    collapse_kernel(HyperConnection connection, Rows residuals, const float* partials, int chunks,
                    const float* earlier_pre, Rows mixes, Rows out) {
  __shared__ float sums[kSums];
  __shared__ __align__(16) float mix[kHyperMixes];
  const RowNorm norm(connection.norm_weight, out.width);
  const int own = min(static_cast<int>(threadIdx.x), connection.outputs - 1);
  const float base = own >= 0 ? connection.base[own] : 0;
  const float scale = own >= 0 ? connection.scale[min(own / kResiduals, 2)] : 0;
  await_earlier_kernels();
  const float* row = residuals.row(blockIdx.x);
  float4 loaded[RowNorm::kHeld][kResiduals];
#pragma unroll
  for (int i = 0; i < RowNorm::kHeld * kResiduals; ++i) {
    const int column = norm.column(i / kResiduals);
    loaded[i / kResiduals][i % kResiduals] =
        blockIdx.y == 0 && column < out.width ? quad_at(row, i % kResiduals * out.width + column) : float4{};
  }
  // Eight lanes add up each sum's chunks.
#pragma unroll 1
  for (int first = warp_index() * 4; first < kSums; first += blockDim.x / 8) {
    const int output = min(first + lane_index() / 8, kSums - 1);
    const float* parts = partials + (static_cast<size_t>(blockIdx.x) * kSums + output) * chunks;
    float sum = 0;
#pragma unroll 1
    for (int start = lane_index() % 8; start < chunks; start += 64) {
#pragma unroll
      for (int i = 0; i < 64; i += 8) sum += start + i < chunks ? parts[start + i] : 0;
    }
    sum = warp_reduce<8>(sum, Sum{});
    if (lane_index() % 8 == 0 && first + lane_index() / 8 < kSums) sums[output] = sum;
  }
  __syncthreads();
  if (threadIdx.x < connection.outputs) {
    const float factor = rsqrtf(__fdividef(sums[kHyperMixes], residuals.width) + connection.norm_epsilon);
    const float logit = sums[own] * factor * scale + base;
    mix[own] = own < kResiduals       ? fast_sigmoid(logit) + connection.mix_epsilon
               : own < 2 * kResiduals ? 2 * fast_sigmoid(logit)
                                      : logit;
    if (blockIdx.y > 0 && own < 2 * kResiduals) mixes.row(blockIdx.x)[own] = mix[own];
  }
  if (connection.collapse != Collapse::kOwnPre && threadIdx.x < kResiduals)
    mix[threadIdx.x] = earlier_pre != nullptr ? earlier_pre[blockIdx.x * kResiduals + threadIdx.x] : 1.0F / kResiduals;
  __syncthreads();

  if (blockIdx.y == 0) {
    float4 held[RowNorm::kHeld] = {};
#pragma unroll
    for (int i = 0; i < RowNorm::kHeld * kResiduals; ++i)
      held[i / kResiduals] =
          add_times(held[i / kResiduals], mix[i % kResiduals], loaded[i / kResiduals][i % kResiduals]);
    const auto sum_at = [&](int column) {
      float4 sum{};
#pragma unroll
      for (int i = 0; i < kResiduals; ++i) sum = add_times(sum, mix[i], quad_at(row, i * out.width + column));
      return sum;
    };
    norm.write(held, sum_at, connection.norm_epsilon, out.row(blockIdx.x));
  } else if (threadIdx.x == 0) {
    sinkhorn(mix + 2 * kResiduals, connection.sinkhorn_iterations, connection.mix_epsilon,
             mixes.row(blockIdx.x) + 2 * kResiduals);
  }
}

// Grid x runs over tokens, and y over their residuals.
__global__ void recall_kernel(Recall recall, Rows residuals) {
  await_earlier_kernels();
  const int hidden = recall.values.width;
  const int first = blockIdx.y * hidden;
  float* residual = residuals.row(blockIdx.x) + first;
  float* key = recall.keys.row(blockIdx.x) + first;
  float sums[3] = {};
#pragma unroll 4
  for (int i = threadIdx.x; i < hidden; i += blockDim.x) {
    sums[0] += residual[i] * key[i] * recall.weight(first + i);
    sums[1] += key[i] * key[i];
    sums[2] += residual[i] * residual[i];
  }
  for (float& sum : sums) sum = block_reduce(sum, Sum{});
  const float gate = recall.gate(sums[0], sums[1], sums[2]);
  for (int i = threadIdx.x; i < hidden; i += blockDim.x)
    residual[i] += key[i] = gate * recall.values.row(blockIdx.x)[i];
}

}  // namespace

void recall(Queue queue, const Recall& recall, Rows residuals) {
  launch("recalling n-grams", recall_kernel, queue, dim3(residuals.count, kResiduals), 512, 0, recall, residuals);
}

void mix_residuals(Queue queue, Rows block_output, const HyperConnection& connection, Rows residuals, Rows mixes,
                   Rows out) {
  require(vectorizable(block_output) && vectorizable(residuals) && vectorizable(mixes) && vectorizable(out),
          "residuals are aligned");
  const int tokens = residuals.count;
  const int chunks = ceil_div(residuals.width / kResiduals, kChunkChannels);
  auto* partials = queue.take<float>(static_cast<size_t>(tokens) * kSums * chunks);
  auto* earlier_pre = connection.collapse == Collapse::kEarlierPre ? queue.take<float4>(tokens) : nullptr;
  const int blocks = lesser(tokens, ceil_div(4 * queue.multiprocessors, 2 * chunks));
  const int tile_tokens = lesser(ceil_div(tokens, blocks), kMostTileTokens);
  const int tiles = ceil_div(tokens, tile_tokens);
  launch("projecting residuals", project_kernel, queue, dim3(lesser(tiles, 8 * blocks), chunks), kWarps * kWarp, 0,
         block_output, connection, residuals, mixes, tile_tokens, partials, earlier_pre);
  if (out.data == nullptr) return;
  launch("collapsing residuals", collapse_kernel, queue, dim3(tokens, connection.outputs == kHyperMixes ? 2 : 1),
         tokens < queue.multiprocessors ? RowNorm::threads_for(out.width) : 256, 0, connection, residuals, partials,
         chunks, reinterpret_cast<const float*>(earlier_pre), mixes, out);
}

}  // namespace tandem::cuda
