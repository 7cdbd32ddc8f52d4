// Prepares queries and keys for attention, and writes keys to the KV cache and the ring buffers.

#include "backend/cuda/device.cuh"

namespace tandem::cuda {
namespace {

constexpr int kHeadsPerBlock = 4;

// A warp quantises `values` to `type` and back, with one scale for each Run of them.
template <int Run>
__device__ void round_runs(float* values, int count, MiniFloat type) {
  for (float* run = values + lane_index(); run < values + count; run += Run) {
    float peak = 0;
    for (int i = 0; i < Run; i += kWarp) peak = fmaxf(peak, fabsf(run[i]));
    const float scale = type.scale_for(warp_reduce(peak, Max{}));
    for (int i = 0; i < Run; i += kWarp) run[i] = type.round(run[i], scale);
  }
}

// A warp's orthonormal Walsh-Hadamard transform, in place. `count` is a power of two.
__device__ void hadamard(float* values, int count) {
  for (int distance = 1; distance < count; distance *= 2) {
    for (int pair = lane_index(); pair < count / 2; pair += kWarp) {
      const int i = 2 * pair - (pair & (distance - 1));
      const float other = values[i + distance];
      values[i + distance] = values[i] - other;
      values[i] += other;
    }
    __syncwarp();
  }
  const float scale = 1 / sqrtf(count);
  for (int i = lane_index(); i < count; i += kWarp) values[i] *= scale;
}

// A warp writes `count` values to a KV cache entry from column `first` on: as scaled FP8 up to the cache's `fp8_width`,
// and as BF16 beyond it.
__device__ void store_entry(const PagedCache& cache, std::byte* entry, int first, const float* values, int count) {
  static_assert(kCacheScaleRun == 2 * kWarp);
  int i = lane_index();
  for (; i < count && first + i < cache.fp8_width; i += kCacheScaleRun) {
    const float scale = e4m3().scale_for(warp_reduce(fmaxf(fabsf(values[i]), fabsf(values[i + kWarp])), Max{}));
    if (lane_index() == 0) *cache.scale_at(entry, first + i) = bits_of(scale) >> 23;
    *cache.code_at(entry, first + i) = to_e4m3(values[i], scale);
    *cache.code_at(entry, first + i + kWarp) = to_e4m3(values[i + kWarp], scale);
  }
  for (; i < count; i += kWarp) *cache.bf16_at(entry, first + i) = to_bf16(values[i]);
}

// Bias, norm, RoPE, rounding and the write to the KV cache in one launch; see HeadTransform. x is [tokens, heads *
// head_dim], and is changed in place. Grid x runs over tokens. A warp takes one head, and holds it in shared memory
// between the stages.
__global__ void transform_kernel(Step step, HeadTransform transform, Rows x) {
  __shared__ float heads[kHeadsPerBlock][kMaxHeadDim];
  if (blockIdx.x == 0) {
    prefetch(transform.norm_weight, transform.head_dim);
    prefetch(transform.rope.frequencies, transform.rope.pairs);
  }
  await_earlier_kernels();
  const int dim = transform.head_dim;
  const int column = (blockIdx.y * kHeadsPerBlock + warp_index()) * dim;
  const StepToken token = step.tokens[blockIdx.x];
  const int ratio = max(transform.cache.ratio, 1);
  if (column >= x.width || (token.position + 1) % ratio != 0) return;
  const int lane = lane_index();
  float* source = x.row(blockIdx.x) + column;
  float* head = heads[warp_index()];

  float sum = 0;
#pragma unroll 16
  for (int i = lane; i < dim; i += kWarp) {
    head[i] = source[i] + (transform.bias != nullptr ? transform.bias[column + i] : 0);
    sum += head[i];
  }
  if (transform.normalize) {
    const float mean = transform.norm_bias != nullptr ? warp_reduce(sum, Sum{}) / dim : 0;
    float squares = 0;
#pragma unroll 16
    for (int i = lane; i < dim; i += kWarp) squares += (head[i] - mean) * (head[i] - mean);
    const float factor = rsqrtf(warp_reduce(squares, Sum{}) / dim + transform.epsilon);
#pragma unroll 16
    for (int i = lane; i < dim; i += kWarp) {
      head[i] = (head[i] - mean) * factor * (transform.norm_weight != nullptr ? transform.norm_weight[i] : 1) +
                (transform.norm_bias != nullptr ? transform.norm_bias[i] : 0);
    }
  }
  __syncwarp();
  for (int pair = lane; pair < transform.rope.pairs; pair += kWarp) {
    float sine;
    float cosine;
    sincosf(transform.rope.angle(token.position + 1 - ratio, pair), &sine, &cosine);
    transform.rope.rotate(head, pair, cosine, sine);
  }
  __syncwarp();
  if (transform.rounding == HeadRounding::kFp8BeforeRope) round_runs<64>(head, transform.rope.first, e4m3());
  if (transform.starts_rounding_with_hadamard()) hadamard(head, dim);
  if (transform.rounding == HeadRounding::kHadamardFp4) round_runs<32>(head, dim, e2m1());
  if (transform.rounding == HeadRounding::kHadamardFp8) round_runs<128>(head, dim, e4m3());

  if (transform.cache.ratio > 0) {
    store_entry(transform.cache, transform.cache.entry(step, token.slot, token.position / ratio),
                transform.cache_column + column, head, dim);
  }
  for (int i = lane; i < dim; i += kWarp) {
    source[i] = head[i];
    if (transform.copy != nullptr)
      transform.copy[static_cast<size_t>(blockIdx.x) * x.width + column + i] = to_bf16(head[i]);
  }
}

// RoPE alone, in place, with a block for each token. Its heads share the angles, and the other columns are not touched.
__global__ void rotate_kernel(Step step, Rope rope, int dim, Rows x) {
  __shared__ float2 turns[kMaxHeadDim / 2];
  if (blockIdx.x == 0) prefetch(rope.frequencies, rope.pairs);
  await_earlier_kernels();
  const int position = step.tokens[blockIdx.x].position;
  for (int pair = threadIdx.x; pair < rope.pairs; pair += blockDim.x)
    sincosf(rope.angle(position, pair), &turns[pair].y, &turns[pair].x);
  __syncthreads();
  for (int i = threadIdx.x; i < x.width / dim * rope.pairs; i += blockDim.x) {
    const int pair = i % rope.pairs;
    rope.rotate(x.row(blockIdx.x) + i / rope.pairs * dim, pair, turns[pair].x, turns[pair].y);
  }
}

// DeepSeek-V4's compressor, which pools the last `ratio` tokens into one cache entry. `out` is [tokens, width], with a
// thread for each element. Rows of tokens that do not complete an entry are left as they are.
__global__ void compress_kernel(Step step, Compression compression, Rows out) {
  await_earlier_kernels();
  const StepToken token = step.tokens[blockIdx.x];
  const int channel = blockIdx.y * blockDim.x + threadIdx.x;
  if (channel >= out.width || (token.position + 1) % compression.ratio != 0) return;
  out.row(blockIdx.x)[channel] = compression.pool(token, blockIdx.x, channel);
}

__device__ void copy_row(std::byte* target, const uint4* source, int bytes) {
  for (int i = threadIdx.x; i < bytes / 16; i += blockDim.x) reinterpret_cast<uint4*>(target)[i] = source[i];
}

// Copies this step's rows into their sequences' ring buffers, with a block for each token. A row that a later one of
// the same step would overwrite is skipped, so no two blocks write the same place.
__global__ void remember_kernel(Step step, RecentRows rows) {
  await_earlier_kernels();
  const StepToken token = step.tokens[blockIdx.x];
  if (token.rows_after >= rows.capacity) return;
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

void transform_heads(Queue queue, const Step& step, const HeadTransform& transform, Rows x) {
  const bool only_rotates = !transform.normalize && transform.rounding == HeadRounding::kNone &&
                            transform.cache.ratio == 0 && transform.copy == nullptr && transform.bias == nullptr;
  if (only_rotates && x.count >= queue.multiprocessors)
    return launch("RoPE", rotate_kernel, queue, x.count, 512, 0, step, transform.rope, transform.head_dim, x);
  const dim3 grid(x.count, ceil_div(x.width / transform.head_dim, kHeadsPerBlock));
  launch("transforming heads", transform_kernel, queue, grid, kHeadsPerBlock * kWarp, 0, step, transform, x);
}

void compress(Queue queue, const Step& step, const Compression& compression, Rows out) {
  launch("compressing", compress_kernel, queue, dim3(out.count, ceil_div(out.width, 128)), 128, 0, step, compression,
         out);
}

void remember(Queue queue, const Step& step, const RecentRows& rows) {
  if (step.snapshot_count > 0 && rows.snapshot_offset >= 0) {
    launch("taking snapshots", snapshot_kernel, queue, dim3(rows.capacity, step.snapshot_count), 64, 0, step, rows);
  }
  launch("updating a ring", remember_kernel, queue, step.count, 256, 0, step, rows);
}

}  // namespace tandem::cuda
