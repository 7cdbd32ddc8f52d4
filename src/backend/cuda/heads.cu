// What makes and stores queries and keys.

#include "backend/cuda/device.cuh"

namespace tandem::cuda {
namespace {

constexpr int kHeadsPerBlock = 4;

template <int Run>
__device__ void round_runs(float* values, int count, MiniFloat type) {
  for (float* run = values + lane_index(); run < values + count; run += Run) {
    float peak = 0;
    for (int i = 0; i < Run; i += kWarp) peak = fmaxf(peak, fabsf(run[i]));
    const float scale = type.scale_for(warp_reduce(peak, Max{}));
    for (int i = 0; i < Run; i += kWarp) run[i] = type.round(run[i], scale);
  }
}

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

// A warp for each head of each token.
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

  float squares = 0;
#pragma unroll 16
  for (int i = lane; i < dim; i += kWarp) {
    head[i] = source[i];
    squares += head[i] * head[i];
  }
  if (transform.normalize) {
    const float factor = rsqrtf(warp_reduce(squares, Sum{}) / dim + transform.epsilon);
#pragma unroll 16
    for (int i = lane; i < dim; i += kWarp) {
      head[i] = head[i] * factor * (transform.norm_weight != nullptr ? transform.norm_weight[i] : 1);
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
  if (transform.rounding == HeadRounding::kHadamardFp4) {
    hadamard(head, dim);
    round_runs<32>(head, dim, e2m1());
  }

  Bf16* cached = transform.cache.ratio > 0
                     ? transform.cache.entry(step, token.slot, token.position / ratio) + transform.cache_column + column
                     : nullptr;
  for (int i = lane; i < dim; i += kWarp) {
    source[i] = head[i];
    if (cached != nullptr) cached[i] = to_bf16(head[i]);
    if (transform.copy != nullptr)
      transform.copy[static_cast<size_t>(blockIdx.x) * x.width + column + i] = to_bf16(head[i]);
  }
}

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

__global__ void remember_kernel(Step step, RecentRows rows) {
  await_earlier_kernels();
  const StepToken token = step.tokens[blockIdx.x];
  if (token.rows_after >= rows.capacity) return;
  copy_row(rows.in_ring(token, token.position), rows.row<const uint4>(token, blockIdx.x, 0), rows.row_bytes);
}

// A block for each row of each snapshot.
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
