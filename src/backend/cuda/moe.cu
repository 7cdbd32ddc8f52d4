// Routing, and the experts that live on the GPU. Nothing here needs the host to know the routing.

#include "backend/cuda/device.cuh"
#include "backend/cuda/gemm/gemm.h"

namespace tandem::cuda {
namespace {

static_assert(sizeof(ExpertTile) == kExpertTileBytes);

// The MoE router's top-k: from `logits`, [tokens, experts], to `picks`, [tokens, router.picks]. A block takes a token,
// with a thread for each expert. An expert's place among the picks is the number of experts that beat it, which needs
// no sort.
__global__ void __launch_bounds__(kMaxExperts) route_kernel(Step step, Router router, Rows logits, Pick* picks) {
  __shared__ float scores[kMaxExperts];
  __shared__ SortKey keys[kMaxExperts];
  __shared__ int chosen[kMaxPicks];
  const int expert = threadIdx.x;
  const bool real = expert < logits.width;
  const float bias = real && router.bias != nullptr ? router.bias[expert] : 0;
  await_earlier_kernels();
  if (router.picks_by_token != nullptr && expert < router.picks) {
    chosen[expert] = router.picks_by_token[static_cast<size_t>(step.tokens[blockIdx.x].id) * router.picks + expert];
  }
  const float* row = logits.row(blockIdx.x);
  const float logit = real ? row[expert] : 0;
  const bool softmax = router.score == RouterScore::kSoftmax;
  const float peak = softmax ? row[index_of(block_reduce(real ? sort_key(logit, expert) : SortKey{0}, Max{}))] : 0;
  const float score = real ? router.score_of(logit, peak) : 0;
  const float total = softmax ? block_reduce(score, Sum{}) : 0;
  float biased = score + bias;
  if (router.kept_groups < router.groups) {
    __shared__ float group_scores[kMaxExperts];
    const int size = logits.width / router.groups;
    scores[expert] = biased;
    __syncthreads();
    if (expert < router.groups) group_scores[expert] = sum_of_two_best(scores + expert * size, size);
    __syncthreads();
    if (real && !router.keeps_group(group_scores, expert / size)) biased = -INFINITY;
  }
  const SortKey key = real ? sort_key(biased, expert) : 0;
  scores[expert] = score;
  keys[expert] = key;
  __syncthreads();
  if (router.picks_by_token == nullptr && real) {
    int place = 0;
#pragma unroll 16
    for (int other = 0; other < blockDim.x; ++other) place += keys[other] > key;
    if (place < router.picks) chosen[place] = expert;
  }
  __syncthreads();
  if (warp_index() > 0) return;
  const bool has_pick = threadIdx.x < router.picks;
  const float picked = has_pick ? scores[chosen[threadIdx.x]] : 0;
  const float factor = router.weight_factor(total, warp_reduce(picked, Sum{}));
  if (has_pick) picks[blockIdx.x * router.picks + threadIdx.x] = {chosen[threadIdx.x], picked * factor};
}

// Picks of experts that are here, sorted by expert. Their order within an expert varies from run to run, which no
// result depends on.
struct Grouping {
  int picks;
  int tile_tokens;
  int tile_count;
  ExpertTile* tiles;
  int* tokens;  // of each sorted row
  int* rows;    // of each pick; -1 if its expert is elsewhere
};

// Sorts the picks by expert for the grouped GEMM, and cuts each expert's rows into tiles. Picks of experts that the
// table lacks are left out. It is one block, with a thread for each expert. The GEMM's grid is sized for the worst
// case, as the host does not know the routing, so unused tiles are made empty.
__global__ void __launch_bounds__(kMaxExperts)
    group_kernel(ExpertTable table, const Pick* picks, Grouping grouping, unsigned long long expert_bytes,
                 unsigned long long* bytes_used) {
  __shared__ int cursors[kMaxExperts];
  __shared__ bool here[kMaxExperts];
  await_earlier_kernels();
  const int expert = threadIdx.x;
  const ExpertSlice* slices = table.slices + expert * table.slice_count;
  cursors[expert] = 0;
  here[expert] = expert < table.experts && slices->present();
  __syncthreads();
  for (int i = threadIdx.x; i < grouping.picks; i += blockDim.x) {
    if (here[picks[i].expert]) atomicAdd(&cursors[picks[i].expert], 1);
  }
  __syncthreads();

  const int count = cursors[expert];
  uint32_t total;
  const int first = block_prefix_sum(count, total);
  int tile = block_prefix_sum(ceil_div(count, grouping.tile_tokens), total);
  for (int done = 0; done < count; done += grouping.tile_tokens) {
    grouping.tiles[tile++] = {slices, first + done, min(grouping.tile_tokens, count - done)};
  }
  for (int i = total + threadIdx.x; i < grouping.tile_count; i += blockDim.x) grouping.tiles[i] = {};
  cursors[expert] = first;
  const int experts_used = __syncthreads_count(count > 0);
  if (threadIdx.x == 0) atomicAdd(bytes_used, experts_used * expert_bytes);

  for (int i = threadIdx.x; i < grouping.picks; i += blockDim.x) {
    const int row = here[picks[i].expert] ? atomicAdd(&cursors[picks[i].expert], 1) : -1;
    grouping.rows[i] = row;
    if (row >= 0) grouping.tokens[row] = i / table.picks;
  }
}

// Adds each token's expert outputs, times their routing weights, to `out`, [tokens, hidden]. `outputs` is [slices *
// sorted rows, hidden]. Grid x runs over tokens, and a thread takes four columns. It adds in order of pick and uses no
// atomics, so results repeat exactly.
__global__ void weighted_sum_kernel(const Pick* picks, int picks_per_token, const int* rows, Rows outputs, int slices,
                                    Rows out) {
  await_earlier_kernels();
  const int first = blockIdx.x * picks_per_token;
  const bool has_pick = lane_index() < picks_per_token;
  const int my_row = has_pick ? rows[first + lane_index()] : -1;
  const float my_weight = has_pick ? picks[first + lane_index()].weight : 0;
  if (__all_sync(kAllLanes, my_row < 0)) return;
  const int vector = blockIdx.y * blockDim.x + threadIdx.x;
  const bool inside = vector < out.width / 4;
  auto* target = reinterpret_cast<float4*>(out.row(blockIdx.x)) + vector;
  float4 sum = inside ? *target : float4{};
  for (int slice = 0; slice < slices; ++slice) {
    const Rows own = outputs.rows(slice * (outputs.count / slices), outputs.count / slices);
#pragma unroll 8
    for (int i = 0; i < picks_per_token; ++i) {
      const int row = __shfl_sync(kAllLanes, my_row, i);
      const float weight = __shfl_sync(kAllLanes, my_weight, i);
      const float4 x = inside && row >= 0 ? reinterpret_cast<const float4*>(own.row(row))[vector] : float4{};
      sum = {sum.x + weight * x.x, sum.y + weight * x.y, sum.z + weight * x.z, sum.w + weight * x.w};
    }
  }
  if (inside) *target = sum;
}

}  // namespace

void route(Queue queue, const Step& step, const Router& router, Rows logits, Pick* picks) {
  launch("routing", route_kernel, queue, logits.count, round_up(logits.width, kWarp), 0, step, router, logits, picks);
}

void add_experts(Queue queue, const ExpertTable& table, Rows x, const Pick* picks, Rows out,
                 unsigned long long* bytes_used) {
  require(vectorizable(out), "rows of experts' sums are aligned");
  Grouping grouping{};
  grouping.picks = x.count * table.picks;
  const int rows = lesser(grouping.picks, table.most_picks);
  grouping.tile_tokens = x.count <= kPairTile                                ? kPairTile
                         : grouping.picks <= table.experts * kNarrowTile / 2 ? kNarrowTile
                                                                             : kWideTile;
  grouping.tile_count = lesser(rows, rows / grouping.tile_tokens + table.experts);
  grouping.tiles = queue.take<ExpertTile>(grouping.tile_count);
  grouping.tokens = queue.take<int>(rows);
  grouping.rows = queue.take<int>(grouping.picks);
  unsigned long long expert_bytes = 0;
  for (int slice = 0; slice < table.slice_count; ++slice) expert_bytes += table.shapes[slice].bytes();
  launch("grouping by expert", group_kernel, queue, 1, round_up(table.experts, kWarp), 0, table, picks, grouping,
         expert_bytes, bytes_used);

  for (int slice = 0, slices = 0; slice < table.slice_count; slice += slices) {
    const ExpertSlice& shape = table.shapes[slice];
    slices = x.count <= kTokensToJoinSlices ? count_alike(&shape, table.slice_count - slice) : 1;
    const int width = shape.gate.rows;
    if (width == 0) continue;
    Queue rest = queue;
    const Rows gate_up = rest.take_rows(slices * rows, 2 * width);
    const Rows outputs = rest.take_rows(slices * rows, out.width);
    const auto product = [&](const int* input_rows, Projection first, int projections) {
      return ExpertProduct{grouping.tiles, grouping.tile_count, grouping.tile_tokens, input_rows, slice, slices,
                           first,          projections};
    };
    if (shape.gate.format == shape.up.format) {
      multiply_experts(rest, product(grouping.tokens, kGate, 2), shape.gate, x, gate_up);
    } else {
      multiply_experts(rest, product(grouping.tokens, kGate, 1), shape.gate, x, gate_up);
      multiply_experts(rest, product(grouping.tokens, kUp, 1), shape.up, x, gate_up.columns(width, width));
    }
    // Rows beyond the picks that are here hold leftovers, which nothing reads afterwards.
    const Rows activations = gate_up.columns(0, width);
    swiglu(rest, gate_up, table.swiglu_limit, activations);
    multiply_experts(rest, product(nullptr, kDown, 1), shape.down, activations, outputs);
    launch("summing experts", weighted_sum_kernel, rest, dim3(x.count, ceil_div(out.width, 4 * 256)), 256, 0, picks,
           table.picks, grouping.rows, outputs, slices, out);
  }
}

}  // namespace tandem::cuda
