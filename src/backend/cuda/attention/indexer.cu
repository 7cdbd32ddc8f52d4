// The indexer: scores on tensor cores, then an exact top-k by radix search.

#include "backend/cuda/widening.cuh"

namespace tandem::cuda {
namespace {

constexpr int kScoreWarps = 4;
constexpr int kWarpEntries = 16;
constexpr int kPieces = kIndexHeadDim / 8;

// scores[i, entry] = sum over heads of weight * relu(query . key), for token `first_token + i`. Grid x runs over
// tokens, whose queries wait in shared memory. The blocks of grid y take a token's entries in turn, 16 to a warp. A
// token that keeps all its entries is skipped.
__global__ void __launch_bounds__(kScoreWarps* kWarp)
    score_kernel(Step step, IndexerTopK selection, int first_token, Rows scores) {
  __shared__ uint4 queries[kMaxIndexHeads][kPieces + 4];  // padded against bank conflicts
  __shared__ float weights[kMaxIndexHeads];
  await_earlier_kernels();
  const int index = first_token + blockIdx.x;
  const StepToken token = step.tokens[index];
  const int entries = selection.keys.entries_at(token.position);
  if (entries <= selection.keep || blockIdx.y * kScoreWarps * kWarpEntries >= entries) return;

  const int heads = selection.head_weights.width;
  const int padded_heads = round_up(heads, 8);
#pragma unroll 4
  for (int i = threadIdx.x; i < padded_heads * kPieces; i += blockDim.x) {
    queries[i / kPieces][i % kPieces] =
        i < heads * kPieces ? load_as_bf16(selection.queries.row(index) + i * 8) : uint4{};
  }
  for (int i = threadIdx.x; i < padded_heads; i += blockDim.x) {
    weights[i] = i < heads ? selection.head_weights.row(index)[i] : 0;
  }
  __syncthreads();

  const int g = lane_index() / 4;
  const int t = lane_index() % 4;
  for (int first = (blockIdx.y * kScoreWarps + warp_index()) * kWarpEntries; first < entries;
       first += gridDim.y * kScoreWarps * kWarpEntries) {
    uint4 keys[2][kPieces / 4];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      std::byte* entry = selection.keys.entry(step, token.slot, min(first + g + 8 * r, entries - 1));
#pragma unroll
      for (int i = 0; i < kPieces / 4; ++i) keys[r][i] = load_octet(selection.keys, entry, 8 * (4 * i + t));
    }
    float sums[2] = {};
    for (int head = 0; head < padded_heads; head += 8) {
      float products[4] = {};
#pragma unroll
      for (int i = 0; i < kPieces / 4; ++i) mma32(products, keys[0][i], keys[1][i], queries[head + g][4 * i + t]);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i / 2] += weights[head + 2 * t + i % 2] * fmaxf(products[i], 0);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float score = warp_reduce<4>(sums[r], Sum{});
      if (t == 0 && first + g + 8 * r < entries) scores.row(blockIdx.x)[first + g + 8 * r] = score;
    }
  }
}

// Writes the indices of a token's `keep` best scores to its row of `selected`, in ascending order, with a block for
// each token. It finds the lowest score that stays, and then compacts with prefix sums. Of entries that tie there, the
// earliest stay.
__global__ void keep_best_kernel(Step step, IndexerTopK selection, int first_token, Rows scores) {
  await_earlier_kernels();
  const int index = first_token + blockIdx.x;
  const int entries = selection.keys.entries_at(step.tokens[index].position);
  if (entries <= selection.keep) return;
  const float* row = scores.row(blockIdx.x);
  const Cut cut = find_cut(row, entries, selection.keep, [](float) { return 1U; });

  int32_t* selected = selection.selected + static_cast<size_t>(index) * selection.keep;
  uint32_t above = 0;
  uint32_t tied = 0;
  for (int first = 0; first < entries; first += blockDim.x) {
    const int entry = first + threadIdx.x;
    const uint32_t key = entry < entries ? order_key(row[entry]) : 0;
    const bool is_above = key > cut.key;
    const bool is_tied = entry < entries && key == cut.key;
    uint32_t counts;  // two 16-bit sums in one scan
    const uint32_t before = block_prefix_sum(is_above | is_tied << 16, counts);
    const uint32_t tied_before = tied + (before >> 16);
    if (is_above || (is_tied && tied_before < cut.needed)) {
      selected[above + (before & 0xffff) + min(tied_before, cut.needed)] = entry;
    }
    above += counts & 0xffff;
    tied += counts >> 16;
  }
}

}  // namespace

void indexer_top_k(Queue queue, const Step& step, const IndexerTopK& selection) {
  const int most_entries = selection.keys.entries_at(step.position_limit - 1);
  if (most_entries <= selection.keep) return;
  require(vectorizable(selection.queries), "the indexer's queries are aligned");
  // As many tokens at a time as have room for their scores.
  const int batch = lesser<size_t>(step.count, queue.scratch_bytes / sizeof(float) / round_up(most_entries, 64));
  const Rows scores = queue.take_rows(greater(batch, 1), round_up(most_entries, 64));
  for (int first = 0; first < step.count; first += scores.count) {
    const int tokens = lesser(scores.count, step.count - first);
    const int blocks =
        lesser(ceil_div(4 * queue.multiprocessors, tokens), ceil_div(most_entries, kScoreWarps * kWarpEntries));
    launch("scoring entries", score_kernel, queue, dim3(tokens, blocks), kScoreWarps * kWarp, 0, step, selection, first,
           scores);
    launch("selecting entries", keep_best_kernel, queue, tokens, tokens < queue.multiprocessors ? 1024 : 256, 0, step,
           selection, first, scores);
  }
}

}  // namespace tandem::cuda
