// Routing, and the experts that live on the GPU. Nothing here needs the host to know the routing.

#include "backend/cuda/gemm/gemm.h"
#include "backend/cuda/radix_select.cuh"

namespace tandem::cuda {
namespace {

static_assert(sizeof(ExpertTile) == kExpertTileBytes);

// The MoE router's top-k: from `logits`, [tokens, experts], to `picks`, [tokens, router.picks]. A block takes a token,
// with a thread for each expert's score. One warp then finds the best, one after the other.
__global__ void __launch_bounds__(kMaxExperts) route_kernel(Step step, Router router, Rows logits, Pick* picks) {
  __shared__ float scores[kMaxExperts];
  __shared__ SortKey keys[kMaxExperts];
  const int expert = threadIdx.x;
  const bool real = expert < logits.width;
  const float bias = real && router.bias != nullptr ? router.bias[expert] : 0;
  const bool has_pick = threadIdx.x < router.picks;
  int chosen = 0;
  if (router.picks_by_token != nullptr && has_pick)
    chosen = router.picks_by_token[static_cast<size_t>(step.tokens[blockIdx.x].id) * router.picks + threadIdx.x];
  await_earlier_kernels();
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
  if (warp_index() > 0) return;
  SortKey previous = ~SortKey{0};
#pragma unroll 1
  for (int place = 0; router.picks_by_token == nullptr && place < router.picks; ++place) {
    SortKey best = 0;
#pragma unroll 1
    for (int first = threadIdx.x; first < blockDim.x; first += 8 * kWarp) {
#pragma unroll
      for (int other = first; other < first + 8 * kWarp; other += kWarp) {
        const SortKey candidate = other < blockDim.x ? keys[other] : 0;
        if (candidate < previous) best = max(best, candidate);
      }
    }
    previous = highest_in_warp(best);
    if (place == threadIdx.x) chosen = index_of(previous);
  }
  const float picked = has_pick ? scores[chosen] : 0;
  const float factor = router.weight_factor(total, warp_reduce(picked, Sum{}));
  if (has_pick) picks[blockIdx.x * router.picks + threadIdx.x] = {chosen, picked * factor};
}

// Picks of experts that are here, sorted by expert. Their order within an expert varies from run to run, which no
// result depends on.
struct Grouping {
  int picks;
  int tile_tokens;
  int tile_count;
  ExpertTile* tiles;
  int* tokens;      // of each sorted row
  int* rows;        // of each pick; -1 if its expert is elsewhere
  int room;         // for sorted rows
  bool fills_room;  // with token 0, so that all of `tokens` can be read

  // A single token's picks are not sorted, and each is its own row and tile.
  [[nodiscard]] TANDEM_INLINE bool is_direct() const { return tiles == nullptr; }
};

// Sorts the picks by expert for the grouped GEMM, and cuts each expert's rows into tiles. Picks of experts that the
// table lacks are left out. It is one block, with at least a thread for each expert. The GEMM's grid is sized for the
// worst case, as the host does not know the routing, so unused tiles are made empty.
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
#pragma unroll 4
  for (int i = threadIdx.x; i < grouping.picks; i += blockDim.x) {
    if (here[picks[i].expert]) atomicAdd(&cursors[picks[i].expert], 1);
  }
  __syncthreads();

  const int count = cursors[expert];
  uint32_t total;
  const int first = block_prefix_sum(count, total);
  for (int i = total + threadIdx.x; grouping.fills_room && i < grouping.room; i += blockDim.x) grouping.tokens[i] = 0;
  int tile = block_prefix_sum(ceil_div(count, grouping.tile_tokens), total);
  for (int done = 0; done < count; done += grouping.tile_tokens) {
    grouping.tiles[tile++] = {slices, first + done, min(grouping.tile_tokens, count - done)};
  }
  for (int i = total + threadIdx.x; i < grouping.tile_count; i += blockDim.x) grouping.tiles[i] = {};
  cursors[expert] = first;
  const int experts_used = __syncthreads_count(count > 0);
  if (threadIdx.x == 0) atomicAdd(bytes_used, experts_used * expert_bytes);

#pragma unroll 4
  for (int i = threadIdx.x; i < grouping.picks; i += blockDim.x) {
    const int row = here[picks[i].expert] ? atomicAdd(&cursors[picks[i].expert], 1) : -1;
    grouping.rows[i] = row;
    if (row >= 0) grouping.tokens[row] = i / table.picks;
  }
}

// Adds each token's expert outputs, times their routing weights, to `out`, [tokens, hidden]. `outputs` is [slices *
// sorted rows, hidden]. Grid x runs over tokens, and a thread takes four columns at a time. It adds in order of pick
// and uses no atomics, so results repeat exactly.
__global__ void weighted_sum_kernel(ExpertTable table, const Pick* picks, Grouping grouping, Rows outputs, int slices,
                                    Rows out, unsigned long long expert_bytes, unsigned long long* bytes_used) {
  const int pick = blockIdx.x * table.picks + min(lane_index(), table.picks - 1);
  const float my_weight = __ldcg(&picks[pick].weight);
  int my_row = pick;
  if (!grouping.is_direct()) {
    my_row = __ldcg(grouping.rows + pick);
  } else if (const ExpertSlice* slice = table.slices + __ldcg(&picks[pick].expert) * table.slice_count;
             __ldcg(reinterpret_cast<const unsigned long long*>(&slice->gate.data)) == 0) {
    my_row = -1;
  }
  if (lane_index() >= table.picks) my_row = -1;
  const int present = __popc(__ballot_sync(kAllLanes, my_row >= 0));
  await_earlier_kernels();
  if (present == 0) return;
  if (grouping.is_direct() && blockIdx.y == 0 && threadIdx.x == 0) atomicAdd(bytes_used, present * expert_bytes);
  constexpr int kAtOnce = 8;
#pragma unroll 1
  for (int start = 4 * blockIdx.y * blockDim.x; start < out.width; start += 4 * gridDim.y * blockDim.x) {
    const int column = start + 4 * threadIdx.x;
    const bool inside = column < out.width;
    float4 sum = inside ? quad_at(out.row(blockIdx.x), column) : float4{};
#pragma unroll 1
    for (int slice = 0; slice < slices; ++slice) {
#pragma unroll 1
      for (int first = 0; first < table.picks; first += kAtOnce) {
        float4 terms[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const int row = __shfl_sync(kAllLanes, my_row, first + i);
          terms[i] = inside && row >= 0 ? quad_at(outputs.row(slice * grouping.room + row), column) : float4{};
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) sum = add_times(sum, __shfl_sync(kAllLanes, my_weight, first + i), terms[i]);
      }
    }
    if (inside) quad_at(out.row(blockIdx.x), column) = sum;
  }
}

// Consecutive slices of one shape, of all the experts that are here.
struct SliceRun {
  const ExpertTable& table;
  const Pick* picks;
  const Grouping& grouping;
  const ExpertSlice& shape;
  int first;
  int count;

  [[nodiscard]] int rows() const { return count * grouping.room; }
  [[nodiscard]] int width() const { return shape.gate.rows; }
  [[nodiscard]] bool joins_gate_and_up() const { return shape.gate.has_panels_like(shape.up); }
  [[nodiscard]] Product product(Projection projection, const int* input_rows) const {
    const Matrix& matrix = projection == kGate ? shape.gate : projection == kUp ? shape.up : shape.down;
    return {matrix,
            matrix.rows,
            grouping.room,
            grouping.tile_tokens,
            {grouping.tiles, grouping.tile_count, input_rows, first, count, projection,
             grouping.is_direct() ? picks : nullptr, table.slices, table.slice_count}};
  }
};

// These two return the experts' outputs, [run.rows(), hidden], in the scratch memory. Rows beyond the picks that are
// here hold leftovers, which nothing reads afterwards.
template <class Input>
Rows run_for_few_tokens(Queue queue, const SliceRun& run, const Input& x) {
  const int* tokens = run.grouping.tokens;
  const Rows gate_up = queue.take_rows(run.rows(), 2 * run.width());
  const Rows gates = gate_up.columns(0, run.width());
  const Rows outputs = queue.take_rows(run.rows(), run.shape.down.rows);
  LinearInput activations = gates;
  if (run.joins_gate_and_up()) {
    gemv(queue, run.product(kGate, tokens), x, {GemmOutput::kSwiglu, gates.data, gates.stride, run.table.swiglu_limit});
  } else {
    gemv(queue, run.product(kGate, tokens), x, GemmOutput::floats(gates));
    gemv(queue, run.product(kUp, tokens), x, GemmOutput::floats(gate_up.columns(run.width(), run.width())));
    activations = LinearInput::swiglu(gate_up, run.table.swiglu_limit);
  }
  Product down = run.product(kDown, nullptr);
  if (down.tile_tokens == kPairTile && run.joins_gate_and_up()) {
    gemv(queue, down, activations, GemmOutput::floats(outputs));
  } else {
    const RoundedRows rounded = RoundedRows::take(queue, run.rows(), run.width());
    round_rows(queue, activations, nullptr, rounded);
    down.tile_tokens = kNarrowTile;
    gemv(queue, down, rounded, GemmOutput::floats(outputs));
  }
  return outputs;
}

Rows run_for_many_tokens(Queue queue, const SliceRun& run, RoundedRows x, const int* input_rows) {
  const RoundedRows activations = RoundedRows::take(queue, run.rows(), run.width());
  if (run.joins_gate_and_up()) {
    gemm(queue, run.product(kGate, input_rows), x,
         {GemmOutput::kSwiglu, activations.data, activations.stride, run.table.swiglu_limit});
  } else {
    const Rows gate_up = Queue(queue).take_rows(run.rows(), 2 * run.width());  // the outputs take its place
    const Rows gates = gate_up.columns(0, run.width());
    gemm(queue, run.product(kGate, input_rows), x, GemmOutput::floats(gates));
    gemm(queue, run.product(kUp, input_rows), x, GemmOutput::floats(gate_up.columns(run.width(), run.width())));
    round_rows(queue, LinearInput::swiglu(gate_up, run.table.swiglu_limit), nullptr, activations);
  }
  const Rows outputs = queue.take_rows(run.rows(), run.shape.down.rows);
  gemm(queue, run.product(kDown, nullptr), activations, GemmOutput::floats(outputs));
  return outputs;
}

}  // namespace

void route(Queue queue, const Step& step, const Router& router, Rows logits, Pick* picks) {
  launch("routing", route_kernel, queue, logits.count, round_up(logits.width, kWarp), 0, step, router, logits, picks);
}

void add_experts(Queue queue, const ExpertTable& table, Rows x, const Pick* picks, LateRows late_out,
                 unsigned long long* bytes_used) {
  Rows out;
  const bool joins_slices = x.count <= kTokensToJoinSlices;
  unsigned long long expert_bytes = 0;
  for (int slice = 0; slice < table.slice_count; ++slice) expert_bytes += table.shapes[slice].bytes();
  const bool by_pairs = x.count <= kPairTile;
  Grouping grouping{};
  grouping.picks = grouping.room = grouping.tile_count = x.count * table.picks;
  grouping.tile_tokens = by_pairs                                                ? kPairTile
                         : grouping.picks <= table.experts * kFewTokensPerExpert ? kNarrowTile
                         : grouping.picks <= table.experts * kShortTile          ? kShortTile
                                                                                 : kWideTile;
  const bool wide = grouping.tile_tokens > kNarrowTile;
  if (x.count > 1) {
    grouping.room = lesser(grouping.picks, table.most_picks);
    // A few uploaded experts need only some of the tokens, and only those are rounded.
    grouping.fills_room = wide && !joins_slices && grouping.room < x.count;
    grouping.tile_count =
        lesser(grouping.room, grouping.room / grouping.tile_tokens + lesser(table.experts, table.most_experts));
    grouping.tiles = queue.take<ExpertTile>(grouping.tile_count);
    grouping.tokens = queue.take<int>(grouping.room);
    grouping.rows = queue.take<int>(grouping.picks);
    launch("grouping by expert", group_kernel, queue, 1, wide ? kMaxExperts : round_up(table.experts, kWarp), 0, table,
           picks, grouping, expert_bytes, bytes_used);
  }
  const bool gathers = grouping.fills_room;
  RoundedRows rounded{};
  if (!by_pairs) {
    rounded = RoundedRows::take(queue, gathers ? grouping.room : x.count, x.width);
    round_rows(queue, x, gathers ? grouping.tokens : nullptr, rounded);
  }

  for (int slice = 0, slices = 0; slice < table.slice_count; slice += slices) {
    slices = joins_slices ? count_alike(table.shapes + slice, table.slice_count - slice) : 1;
    const SliceRun run{table, picks, grouping, table.shapes[slice], slice, slices};
    if (run.width() == 0) continue;
    const Rows outputs = by_pairs ? run_for_few_tokens(queue, run, LinearInput(x))
                         : wide   ? run_for_many_tokens(queue, run, rounded, gathers ? nullptr : grouping.tokens)
                                  : run_for_few_tokens(queue, run, rounded);
    if (out.data == nullptr) out = late_out.get(late_out.context);
    require(vectorizable(out), "rows of experts' sums are aligned");
    // With many tokens there are enough blocks, and one finds out for a whole token that it has no expert here.
    const bool many = x.count > 4 * queue.multiprocessors;
    const int threads = many ? 256 : 64;
    launch("summing experts", weighted_sum_kernel, queue, dim3(x.count, many ? 1 : ceil_div(out.width, 4 * threads)),
           threads, 0, table, picks, grouping, outputs, slices, out, slices * run.shape.bytes(), bytes_used);
  }
  if (out.data == nullptr) late_out.get(late_out.context);
}

}  // namespace tandem::cuda
