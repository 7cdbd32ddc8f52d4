// The indexer's scores, on tensor cores.

#include "backend/cuda/attention/entries.cuh"
#include "backend/cuda/attention/softmax.cuh"
#include "backend/cuda/attention/top_k.h"

namespace tandem::cuda {
namespace {

constexpr int kScoreWarps = 4;
constexpr int kWarpEntries = 16;
constexpr int kPieces = kIndexHeadDim / 8;
constexpr int kPrefillTokens = 8;
constexpr int kPrefillEntries = 64;
constexpr int kMostPrefillHeads = 64;

// scores[i, entry] = sum over heads of weight * relu(query . key), for token `first_token + i`. This one is for
// decoding. Grid x runs over tokens, whose queries wait in shared memory. The blocks of grid y take a token's entries
// in turn, 16 to a warp. A token that keeps all its entries is skipped.
__global__ void __launch_bounds__(kScoreWarps* kWarp)
    score_kernel(Step step, IndexerTopK selection, int first_token, Rows scores) {
  __shared__ uint4 queries[kMaxIndexHeads][kPieces + 4];  // padded against bank conflicts
  __shared__ float weights[kMaxIndexHeads];
  const int index = first_token + blockIdx.x;
  const StepToken token = step.tokens[index];
  await_earlier_kernels();
  const int entries = selection.keys.entries_at(token.position);
  if (entries <= selection.keep || blockIdx.y * kScoreWarps * kWarpEntries >= entries) return;

  const int heads = selection.heads();
  const int padded_heads = round_up(heads, 8);
#pragma unroll 4
  for (int i = threadIdx.x; i < padded_heads * kPieces; i += blockDim.x) {
    queries[i / kPieces][i % kPieces] =
        i < heads * kPieces ? load_as_bf16(selection.queries.row(index) + i * 8) : uint4{};
  }
  for (int i = threadIdx.x; i < padded_heads; i += blockDim.x) {
    weights[i] = i < heads ? selection.weight(index, i) : 0;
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

// The same for the tokens of one segment, of which a block takes eight. A warp keeps one token's queries in registers,
// and all share the keys, which pass through shared memory one tile ahead. The blocks of grid y take the tiles in turn.
template <int Heads>
__global__ void __launch_bounds__(kPrefillTokens* kWarp, 1)
    prefill_score_kernel(const __grid_constant__ Step step, const __grid_constant__ IndexerTopK selection,
                         int first_token, Rows scores) {
  constexpr int kStride = kIndexHeadDim + kRowPadding;
  __shared__ __align__(16) Bf16 tiles[2][kPrefillEntries][kStride];
  await_earlier_kernels();
  const PagedCache& cache = selection.keys;
  const int last_row = min((blockIdx.x + 1) * kPrefillTokens, scores.count) - 1;
  const StepToken last = step.tokens[first_token + last_row];
  const int entries = cache.entries_at(last.position);
  const int begin = blockIdx.y * kPrefillEntries;
  const int hop = gridDim.y * kPrefillEntries;
  if (entries <= selection.keep || begin >= entries) return;

  // A thread copies two octets of each of two entries, which lie in the same page or in two.
  const int own_entry = threadIdx.x / 8;
  const int own_column = threadIdx.x % 8 * 8;
  std::byte* sources[2];
  const auto find_sources = [&](int first) {
#pragma unroll
    for (int i = 0; i < 2; ++i) sources[i] = cache.entry(step, last.slot, min(first + own_entry + 32 * i, entries - 1));
  };
  const auto start_tile = [&](int stage) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = own_column + i % 2 * 64;
      fetch_octet(&tiles[stage][own_entry + i / 2 * 32][column], cache, sources[i / 2], column, true);
    }
  };
  find_sources(begin);
  start_tile(0);
  find_sources(begin + hop);

  const int g = lane_index() / 4;
  const int t = lane_index() % 4;
  const int row = min(blockIdx.x * kPrefillTokens + warp_index(), last_row);
  const int heads = selection.heads();
  uint2 queries[Heads / 8][kIndexHeadDim / 16];
  float weights[Heads / 8][2];
#pragma unroll
  for (int n = 0; n < Heads / 8; ++n) {
    const float* query = selection.queries.row(first_token + row) + min(8 * n + g, heads - 1) * kIndexHeadDim + 2 * t;
#pragma unroll
    for (int k = 0; k < kIndexHeadDim / 16; ++k)
      queries[n][k] = {load_pair_as_bf16(query + 16 * k), load_pair_as_bf16(query + 16 * k + 8)};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int head = 8 * n + 2 * t + i;
      weights[n][i] = head < heads ? selection.weight(first_token + row, head) : 0;
    }
  }

  for (int first = begin, stage = 0; first < entries; first += hop, stage ^= 1) {
    await_copies();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = own_column + i % 2 * 64;
      widen_fetched(&tiles[stage][own_entry + i / 2 * 32][column], cache, column);
    }
    __syncthreads();
    if (first + hop < entries) start_tile(stage ^ 1);
    find_sources(first + 2 * hop);

    float sums[kPrefillEntries / 8] = {};  // of entries g, g + 8 and so on
#pragma unroll
    for (int m = 0; m < kPrefillEntries / 16; ++m) {
      float products[Heads / 8][4] = {};
#pragma unroll
      for (int k = 0; k < kIndexHeadDim / 16; ++k) {
        const uint4 keys = load_matrices(&tiles[stage][16 * m][16 * k] + rows_first(kStride));
#pragma unroll
        for (int n = 0; n < Heads / 8; ++n) mma(products[n], keys, queries[n][k].x, queries[n][k].y);
      }
#pragma unroll
      for (int i = 0; i < Heads / 2; ++i)
        sums[2 * m + i % 4 / 2] += weights[i / 4][i % 2] * fmaxf(products[i / 4][i % 4], 0);
    }
    // Rows are padded to whole tiles, and nothing reads a score beyond its token's own entries.
#pragma unroll
    for (int i = 0; i < kPrefillEntries / 8; i += 4) {
      float score = 0;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float sum = warp_reduce<4>(sums[i + j], Sum{});
        if (j == t) score = sum;
      }
      scores.row(row)[first + 8 * (i + t) + g] = score;
    }
  }
}

// Grid x runs over tokens, with a thread for each block of their entries. If the candidates are to be chosen, it writes
// the blocks' scores to `best`. Otherwise it gives the lowest score to the entries outside them.
__global__ void candidates_kernel(Step step, IndexerTopK selection, int first_token, Rows scores, Rows best) {
  await_earlier_kernels();
  const Candidates& candidates = selection.candidates;
  const int index = first_token + blockIdx.x;
  const int entries = selection.keys.entries_at(step.tokens[index].position);
  const int block = blockIdx.y * blockDim.x + threadIdx.x;
  if (!candidates.narrow(entries) || block * candidates.run >= entries) return;
  float* own = scores.row(blockIdx.x) + block * candidates.run;
  const bool is_newest = (block + 1) * candidates.run >= entries;
  if (candidates.chooses) {
    float peak = is_newest ? INFINITY : -INFINITY;
    for (int i = 0; i < candidates.run && !is_newest; ++i) peak = fmaxf(peak, own[i]);
    best.row(blockIdx.x)[block] = peak;
  } else if (!is_newest && !candidates.has(index, block)) {
    for (int i = 0; i < candidates.run; ++i) own[i] = -INFINITY;
  }
}

// As many tokens at a time as have room for their scores.
void score_and_select(Queue queue, const Step& step, const IndexerTopK& selection, bool prefills) {
  const int most_entries = selection.keys.entries_at(step.position_limit - 1);
  if (most_entries <= selection.keep) return;
  const int width = round_up(most_entries, kPrefillEntries);
  const Candidates& candidates = selection.candidates;
  const int most_blocks = candidates.narrow(most_entries) ? round_up(ceil_div(most_entries, candidates.run), 16) : 0;
  const size_t for_teams = lesser(step.count, kShortStepRows) * kTeamBytes + 3 * kScratchAlignment;
  const int batch =
      lesser<size_t>(step.count, (queue.scratch_bytes - for_teams) / sizeof(float) / (width + most_blocks));
  const Rows room = queue.take_rows(greater(batch, 1), width);
  const Rows best = queue.take_rows(room.count, most_blocks);
  const int ratio = selection.keys.ratio;
  for (int first = 0; first < step.count; first += room.count) {
    const Rows scores = room.rows(0, lesser(room.count, step.count - first));
    if (prefills) {
      // Enough blocks that the last wave matters little, each with enough tiles to repay the loading of its queries.
      const int groups = ceil_div(scores.count, kPrefillTokens);
      const int blocks = lesser(ceil_div(8 * queue.multiprocessors, groups), ceil_div(width, 32 * kPrefillEntries));
      const auto kernel = selection.heads() <= 8                       ? prefill_score_kernel<8>
                          : selection.heads() <= kMostPrefillHeads / 2 ? prefill_score_kernel<kMostPrefillHeads / 2>
                                                                       : prefill_score_kernel<kMostPrefillHeads>;
      launch("scoring entries", kernel, queue, dim3(groups, blocks), kPrefillTokens * kWarp, 0, step, selection, first,
             scores);
    } else {
      const int blocks =
          lesser(ceil_div(4 * queue.multiprocessors, scores.count), ceil_div(most_entries, kScoreWarps * kWarpEntries));
      launch("scoring entries", score_kernel, queue, dim3(scores.count, blocks), kScoreWarps * kWarp, 0, step,
             selection, first, scores);
    }
    if (most_blocks > 0) {
      launch("choosing candidates", candidates_kernel, queue, dim3(scores.count, ceil_div(most_blocks, 256)), 256, 0,
             step, selection, first, scores, best);
      if (candidates.chooses)
        keep_best(queue, step, {ratio, candidates.run, candidates.keep, candidates.blocks}, first,
                  best.rows(0, scores.count));
    }
    keep_best(queue, step, {ratio, 1, selection.keep, selection.selected}, first, scores);
  }
}

}  // namespace

void indexer_top_k(Queue queue, const Step& step, const IndexerTopK& selection) {
  require(vectorizable(selection.queries), "the indexer's queries are aligned");
  require(step.segment_count > 0, "a step lists its segments");
  const auto with = [&](bool prefills) {
    return [&, prefills](const Step& part, int first) {
      IndexerTopK own = selection;
      own.queries = selection.queries.rows(first, part.count);
      own.head_weights = selection.head_weights.rows(first, part.count);
      own.selected += static_cast<size_t>(first) * selection.keep;
      own.candidates.blocks += static_cast<size_t>(first) * selection.candidates.keep;
      score_and_select(queue, part, own, prefills);
    };
  };
  step.split(
      [&](const StepSegment& segment) {
        return segment.rows >= 2 * kPrefillTokens && selection.heads() <= kMostPrefillHeads;
      },
      with(true), with(false));
}

}  // namespace tandem::cuda
