// Gives each segment of a step the attention kernel that suits it, and combines the results of split keys.

#include "backend/cuda/attention/kernels.h"
#include "backend/cuda/attention/softmax.cuh"

namespace tandem::cuda {
namespace {

constexpr int kMostWarps = 8;
constexpr int kSplitsAtOnce = 8;
constexpr int kRunColumns = 4 * kWarp;

// Four columns of a weighted sum, with the softmax that weights it.
struct Weighted {
  float4 sum;
  float peak;
  float total;

  __device__ void add(const Weighted& other) {
    const float common = fmaxf(peak, other.peak);
    const float mine = __expf(peak - common);
    const float its = __expf(other.peak - common);
    sum = {sum.x * mine + other.sum.x * its, sum.y * mine + other.sum.y * its, sum.z * mine + other.sum.z * its,
           sum.w * mine + other.sum.w * its};
    total = total * mine + other.total * its;
    peak = common;
  }
};

// Grid x runs over rows, y over heads and z over runs of 128 columns. The warps take a row's splits in turn.
__global__ void __launch_bounds__(kMostWarps* kWarp)
    combine_kernel(Partials partials, int dim, const StepToken* tokens, Rope rope, Rows out) {
  __shared__ Weighted of_warp[kMostWarps][kWarp];
  const int column = blockIdx.z * kRunColumns + 4 * lane_index();
  const bool rotates = column >= rope.first && column < rope.first + 2 * rope.pairs;
  float2 turns[2] = {};  // sine and cosine
#pragma unroll
  for (int i = 0; i < 2 && rotates; ++i)
    sine_and_cosine(rope.angle(tokens[blockIdx.x].position, (column - rope.first) / 2 + i), turns[i].x, turns[i].y);
  await_earlier_kernels();
  const auto write = [&](float4 x) {
    if (rotates) {
      x = add_times({}, rope.magnitude,
                    {x.x * turns[0].y - x.y * turns[0].x, x.x * turns[0].x + x.y * turns[0].y,
                     x.z * turns[1].y - x.w * turns[1].x, x.z * turns[1].x + x.w * turns[1].y});
    }
    quad_at(out.row(blockIdx.x), blockIdx.y * dim + column) = x;
  };
  const SplitRange splits = partials.of_row != nullptr
                                ? partials.of_row[blockIdx.x]
                                : SplitRange{static_cast<int>(blockIdx.x) * partials.splits, partials.splits};
  if (splits.count == 1) {
    if (rotates && warp_index() == 0) write(quad_at(out.row(blockIdx.x), blockIdx.y * dim + column));
    return;
  }
  const int warps = blockDim.x / kWarp;
  Weighted all{{}, kNoPeak, 0};
#pragma unroll 1
  for (int first = warp_index(); first < splits.count; first += kSplitsAtOnce * warps) {
    Weighted loaded[kSplitsAtOnce];
#pragma unroll
    for (int i = 0; i < kSplitsAtOnce; ++i) {
      const int split = first + i * warps;
      const size_t index = static_cast<size_t>(splits.first + min(split, splits.count - 1)) * gridDim.y + blockIdx.y;
      const float2 softmax = partials.peak_and_total[index];
      loaded[i] = {quad_at(partials.values + index * dim, min(column, dim - 4)),
                   split < splits.count ? softmax.x : -INFINITY, softmax.y};
    }
#pragma unroll
    for (const Weighted& split : loaded) all.add(split);
  }
  of_warp[warp_index()][lane_index()] = all;
  __syncthreads();
  if (warp_index() > 0 || column >= dim) return;
#pragma unroll 1
  for (int warp = 1; warp < warps; ++warp) all.add(of_warp[warp][lane_index()]);
  write(add_times({}, __fdividef(1, all.total), all.sum));
}

}  // namespace

void rotate_output(const Queue& queue, const Step& step, const Attention& attention, Rows out) {
  const TransformedHeads heads{{.head_dim = attention.head_dim, .rope = attention.output_rope}, out};
  if (attention.output_rope.pairs > 0) transform_heads(queue, step, &heads, 1);
}

void combine(const Queue& queue, const Step& step, const Attention& attention, const Partials& partials, Rows out) {
  const dim3 grid(out.count, attention.heads, ceil_div(attention.head_dim, kRunColumns));
  launch("combining attention", combine_kernel, queue, grid,
         lesser(ceil_div(partials.splits, kSplitsAtOnce), kMostWarps) * kWarp, 0, partials, attention.head_dim,
         step.tokens, attention.output_rope, out);
}

void attend(Queue queue, const Step& step, const Attention& attention, Rows queries, Rows out) {
  require(vectorizable(queries) && vectorizable(out), "rows of attention are aligned");
  require(attention.output_rope.pairs == 0 || (attention.output_rope.adjacent && attention.value_column == 0),
          "only latent attention rotates its output");
  require(step.segment_count > 0, "a step lists its segments");
  const auto with = [&](auto* kernel) {
    return [&, kernel](const Step& part, int first) {
      kernel(queue, part, attention.from_row(first), queries.rows(first, part.count), out.rows(first, part.count));
    };
  };
  const bool grouped = attention.value_column != 0;
  step.split(
      [&](const StepSegment& segment) {
        return grouped ? suits_prefill(attention, segment) : suits_latent(queue, attention, segment);
      },
      with(grouped ? attend_prefill : attend_latent), with(attend_decode));
}

}  // namespace tandem::cuda
