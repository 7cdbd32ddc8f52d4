// Prepares queries and keys for attention, and writes keys to the KV cache and the ring buffers.

#include "backend/cuda/tensor_cores.cuh"

namespace tandem::cuda {
namespace {

constexpr int kTransformThreads = kMaxHeadDim / 4;

// Each part has a range of grid y.
struct TransformLaunch {
  TransformedHeads parts[kMostTransformsAtOnce];
  int first_blocks[kMostTransformsAtOnce];
  int head_shifts[kMostTransformsAtOnce];  // a head has 1 << shift threads
  int turns;                               // in which a block takes further heads, with the same angles
};

// Over each run of `lanes` lanes, which is a power of two.
template <class Op>
__device__ __forceinline__ float reduce_lanes(float value, int lanes, Op op) {
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2)
    value = op(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

__device__ __forceinline__ float sum_over_head(float value, int threads) {
  __shared__ float of_warp[kTransformThreads / kWarp];
  value = reduce_lanes(value, min(threads, kWarp), Sum{});
  if (threads <= kWarp) return value;
  __syncthreads();
  if (lane_index() == 0) of_warp[warp_index()] = value;
  __syncthreads();
  const float pair = of_warp[warp_index() & 2] + of_warp[warp_index() | 1];
  return threads == 2 * kWarp ? pair : pair + (of_warp[~warp_index() & 2] + of_warp[(~warp_index() & 2) + 1]);
}

// The largest magnitude in this thread's run of values.
__device__ __forceinline__ float peak_of_run(const float (&values)[4], int run) {
  const float peak = fmaxf(fmaxf(fabsf(values[0]), fabsf(values[1])), fmaxf(fabsf(values[2]), fabsf(values[3])));
  return reduce_lanes(peak, run / 4, Max{});
}

// The orthonormal Walsh-Hadamard transform of a head of up to 128.
__device__ __forceinline__ void hadamard(float (&v)[4], int dim) {
  const float pairs[] = {v[0] + v[1], v[0] - v[1], v[2] + v[3], v[2] - v[3]};
#pragma unroll
  for (int i = 0; i < 4; ++i) v[i] = i < 2 ? pairs[i] + pairs[i + 2] : pairs[i - 2] - pairs[i];
#pragma unroll 1
  for (int distance = 1; distance < dim / 4; distance *= 2) {
    const float sign = (lane_index() & distance) != 0 ? -1 : 1;
#pragma unroll
    for (float& value : v) value = __shfl_xor_sync(kAllLanes, value, distance) + sign * value;
  }
  const float scale = 1 / sqrtf(dim);
#pragma unroll
  for (float& value : v) value *= scale;
}

// Bias, norm, RoPE, rounding and the write to the KV cache in one launch; see HeadTransform. Grid x runs over tokens,
// and a thread holds four neighbouring values. All that does not depend on those is ready before they are.
__global__ void __launch_bounds__(kTransformThreads)
    transform_kernel(const __grid_constant__ Step step, const __grid_constant__ TransformLaunch all) {
  __shared__ __align__(16) float exchange[kMaxHeadDim];
  int part = 0;
#pragma unroll
  for (int i = 1; i < kMostTransformsAtOnce; ++i) part += blockIdx.y >= all.first_blocks[i];
  const HeadTransform& transform = all.parts[part].transform;
  const Rows x = all.parts[part].x;
  const int dim = transform.head_dim;
  const int shift = all.head_shifts[part];
  const int in_head = 4 * (threadIdx.x & ((1 << shift) - 1));
  const StepToken token = step.tokens[blockIdx.x];
  const PagedCache& cache = transform.cache;
  const int ratio = max(cache.ratio, 1);
  if ((token.position + 1) % ratio != 0) return await_earlier_kernels();

  std::byte* entry = cache.ratio > 0 ? cache.entry(step, token.slot, token.position / ratio) : nullptr;
  const Rope& rope = transform.rope;
  float cosines[4];
  float sines[4];
  int partners[4];  // negative for a value that is not rotated
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int place = in_head + i - rope.first;
    const bool rotates = place >= 0 && place < 2 * rope.pairs;
    const bool second = rope.adjacent ? place % 2 != 0 : place >= rope.pairs;
    const int distance = rope.adjacent ? 1 : rope.pairs;
    const int pair = rope.adjacent ? place / 2 : place - (second ? distance : 0);
    sine_and_cosine(rotates ? rope.angle(token.position + 1 - ratio, pair) : 0, sines[i], cosines[i]);
    if (!second) sines[i] = -sines[i];
    partners[i] = rotates ? 4 * static_cast<int>(threadIdx.x) + i + (second ? -distance : distance) : -1;
  }

#pragma unroll 1
  for (int turn = 0; turn < all.turns; ++turn) {
    const int heads_before = ((blockIdx.y - all.first_blocks[part]) * all.turns + turn) * kTransformThreads >> shift;
    if (heads_before * dim >= x.width) break;
    const int column = (heads_before + (threadIdx.x >> shift)) * dim + in_head;
    const bool inside = in_head < dim && column < x.width;
    const auto constants = [&](const float* values, int first, float otherwise) {
      return inside && values != nullptr
                 ? float4{values[first], values[first + 1], values[first + 2], values[first + 3]}
                 : float4{otherwise, otherwise, otherwise, otherwise};
    };
    const bool across_heads = transform.mean_squares.data != nullptr;
    const float4 bias = constants(transform.bias, column, 0);
    const float4 weight = constants(transform.norm_weight, across_heads ? column : in_head, 1);
    const float4 norm_bias = constants(transform.norm_bias, in_head, 0);
    if (turn == 0) await_earlier_kernels();
    __syncthreads();

    float4 quad = add_times(bias, 1, inside ? quad_at(x.row(blockIdx.x), column) : float4{});
    if (transform.normalize) {
      if (transform.norm_bias != nullptr) {
        const float mean = __fdividef(sum_over_head(quad.x + quad.y + quad.z + quad.w, 1 << shift), dim);
        if (inside) quad = add_times(quad, -mean, {1, 1, 1, 1});
      }
      const float mean_square = across_heads ? *transform.mean_squares.row(blockIdx.x)
                                             : __fdividef(sum_over_head(dot(quad, quad), 1 << shift), dim);
      const float factor = rsqrtf(mean_square + transform.epsilon);
      quad = add_times(norm_bias, factor, times(quad, weight));
    }
    float v[] = {quad.x, quad.y, quad.z, quad.w};
    quad_at(exchange, 4 * threadIdx.x) = quad;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (partners[i] >= 0) v[i] = (v[i] * cosines[i] + exchange[partners[i]] * sines[i]) * rope.magnitude;
    }

    if (transform.rounding != HeadRounding::kNone) {
      if (transform.starts_rounding_with_hadamard()) hadamard(v, dim);
      const float peak = peak_of_run(v, transform.rounded_run());
      if (in_head < transform.rounded_dims()) {
#pragma unroll
        for (float& value : v) value = transform.round(value, peak);
      }
    }
    const uint2 as_bf16{pack_bf16(v[0], v[1]), pack_bf16(v[2], v[3])};
    const int cached = transform.cache_column + column;
    if (cache.fp8_width > 0) {
      const float scale = e4m3().scale_for(peak_of_run(v, kCacheScaleRun));
      if (inside && cached < cache.fp8_width) {
        if (cached % kCacheScaleRun == 0) *cache.scale_at(entry, cached) = bits_of(scale) >> 23;
        *reinterpret_cast<uchar4*>(cache.code_at(entry, cached)) = {to_e4m3(v[0], scale), to_e4m3(v[1], scale),
                                                                    to_e4m3(v[2], scale), to_e4m3(v[3], scale)};
      }
    }
    if (!inside) continue;
    if (entry != nullptr && cached >= cache.fp8_width)
      *reinterpret_cast<uint2*>(cache.bf16_at(entry, cached)) = as_bf16;
    quad_at(x.row(blockIdx.x), column) = {v[0], v[1], v[2], v[3]};
    if (transform.copy != nullptr)
      *reinterpret_cast<uint2*>(transform.copy + static_cast<size_t>(blockIdx.x) * x.width + column) = as_bf16;
  }
}

// RoPE alone, in place, with a block for each token. Its heads share the angles, and the other columns are not touched.
__global__ void rotate_kernel(Step step, Rope rope, int dim, Rows x) {
  __shared__ float2 turns[kMaxHeadDim / 2];
  if (blockIdx.x == 0) prefetch(rope.frequencies, rope.pairs);
  await_earlier_kernels();
  const int position = step.tokens[blockIdx.x].position;
  for (int pair = threadIdx.x; pair < rope.pairs; pair += blockDim.x)
    sine_and_cosine(rope.angle(position, pair), turns[pair].y, turns[pair].x);
  __syncthreads();
  for (int i = threadIdx.x; i < x.width / dim * rope.pairs; i += blockDim.x) {
    const int pair = i % rope.pairs;
    rope.rotate(x.row(blockIdx.x) + i / rope.pairs * dim, pair, turns[pair].x, turns[pair].y);
  }
}

// Pools the last `ratio` tokens into one cache entry. `out` is [tokens, width], with a
// thread for each element. Rows of tokens that do not complete an entry are left as they are.
__global__ void compress_kernel(Step step, Compression compression, Rows out) {
  await_earlier_kernels();
  const StepToken token = step.tokens[blockIdx.x];
  const int channel = blockIdx.y * blockDim.x + threadIdx.x;
  if (channel >= out.width || (token.position + 1) % compression.ratio != 0) return;
  out.row(blockIdx.x)[channel] = compression.pool(token, blockIdx.x, channel);
}

__device__ void copy_row(std::byte* target, const uint4* source, int bytes) {
#pragma unroll 1
  for (int i = threadIdx.x; i < bytes / 16; i += blockDim.x) reinterpret_cast<uint4*>(target)[i] = source[i];
}

// Copies this step's rows into their sequences' ring buffers, with a block for each token. A row that a later one of
// the same step would overwrite is skipped, so no two blocks write the same place.
__global__ void remember_kernel(Step step, RecentRows rows) {
  const StepToken token = step.tokens[blockIdx.x];
  await_earlier_kernels();
  if (token.rows_after >= rows.ring_rows()) return;
  copy_row(rows.in_ring(token, token.position), rows.row<const uint4>(token, blockIdx.x, 0), rows.row_bytes);
}

// Saves a ring buffer for the prefix cache, as it would be after a token in the middle of the step. Grid x runs over
// the ring's rows, and y over snapshots, which are in pinned RAM. It must run before remember_kernel overwrites the
// older rows.
__global__ void snapshot_kernel(Step step, RecentRows rows) {
  await_earlier_kernels();
  const SnapshotTarget target = step.snapshots[blockIdx.y];
  const StepToken token = step.tokens[target.row];
  const int back = blockIdx.x;
  if (back > token.position) return;
  copy_row(rows.in_snapshot(target, token.position - back), rows.row<const uint4>(token, target.row, back),
           rows.row_bytes);
}

}  // namespace

void transform_heads(Queue queue, const Step& step, const TransformedHeads* parts, int count) {
  require(count <= kMostTransformsAtOnce, "a launch has room for its transforms");
  TransformLaunch all{.turns = parts[0].x.count > kShortStepRows ? 16 : 1};
  int taken = 0;
  int blocks = 0;
  for (int i = 0; i < count; ++i) {
    const auto& [transform, x] = parts[i];
    const bool only_rotates = !transform.normalize && transform.rounding == HeadRounding::kNone &&
                              transform.cache.ratio == 0 && transform.copy == nullptr && transform.bias == nullptr;
    if (only_rotates && x.count >= queue.multiprocessors) {
      launch("RoPE", rotate_kernel, queue, x.count, 512, 0, step, transform.rope, transform.head_dim, x);
      continue;
    }
    require(vectorizable(x) && transform.head_dim % 4 == 0, "heads are aligned");
    require(!transform.starts_rounding_with_hadamard() || transform.head_dim <= 4 * kWarp, "a warp spreads a head");
    int shift = 0;
    while (4 << shift < transform.head_dim) ++shift;
    all.parts[taken] = parts[i];
    all.first_blocks[taken] = blocks;
    all.head_shifts[taken++] = shift;
    blocks += ceil_div(x.width / transform.head_dim, all.turns * kTransformThreads >> shift);
  }
  for (int i = taken; i < kMostTransformsAtOnce; ++i) all.first_blocks[i] = blocks;
  if (taken > 0)
    launch("transforming heads", transform_kernel, queue, dim3(parts[0].x.count, blocks), kTransformThreads, 0, step,
           all);
}

void compress(Queue queue, const Step& step, const Compression& compression, Rows out) {
  launch("compressing", compress_kernel, queue, dim3(out.count, ceil_div(out.width, 128)), 128, 0, step, compression,
         out);
}

void remember(Queue queue, const Step& step, const RecentRows& rows) {
  if (step.snapshot_count > 0 && rows.snapshot_offset >= 0) {
    launch("taking snapshots", snapshot_kernel, queue, dim3(rows.capacity, step.snapshot_count), 64, 0, step, rows);
  }
  launch("updating a ring", remember_kernel, queue, step.count, lesser(round_up(rows.row_bytes / 16, kWarp), 1024), 0,
         step, rows);
}

}  // namespace tandem::cuda
