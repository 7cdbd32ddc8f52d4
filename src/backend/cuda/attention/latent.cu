// Prefill attention where one latent is the key and the value of all heads. Each token may have keys of its own, picked
// by an indexer, so it is a token's heads that share the reading of them.

#include "backend/cuda/attention/entries.cuh"
#include "backend/cuda/attention/kernels.h"
#include "backend/cuda/attention/softmax.cuh"

namespace tandem::cuda {
namespace {

constexpr int kHeads = 64;
constexpr int kWarps = 2 * kHeads / 16;
constexpr int kThreads = kWarps * kWarp;
constexpr int kKeys = 32;
constexpr int kLanesPerKey = kThreads / kKeys;

template <int Positional>
constexpr int kStride = kMaxHeadDim + Positional + kRowPadding;

// A block takes 64 heads of one token. Grid x runs over such heads, and y over tokens.
//
// Two warps share 16 heads. Each keeps one half of the queries' columns in registers and scores the keys with it. They
// swap those sums, both take the softmax, and each mixes one half of the values' columns. Keys pass through shared
// memory in tiles of 32, one tile ahead. Their addresses take two dependent loads, and are found 256 at a time.
template <int Positional>
__global__ void __launch_bounds__(kThreads, 1)
    latent_kernel(const __grid_constant__ Step step, const __grid_constant__ Attention attention, Rows queries,
                  Rows out) {
  constexpr int kKeyDim = kMaxHeadDim + Positional;
  constexpr int kTile = kKeys * kStride<Positional>;
  extern __shared__ uint4 shared[];
  __shared__ float4 half_scores[kWarps][kKeys / 8][kWarp];
  __shared__ std::byte* addresses[2 * kThreads];
  Bf16* tiles = reinterpret_cast<Bf16*>(shared);
  await_earlier_kernels();

  const int index = blockIdx.y;
  const VisibleKeys visible(attention, step, index);
  const int count = visible.count();
  const int half = warp_index() % 2;
  const int first_head = blockIdx.x * kHeads + warp_index() / 2 * 16 + lane_index() / 4;
  const auto head_of = [&](int r) { return min(first_head + 8 * r, attention.heads - 1); };

  // A tile that reaches past the last key repeats it.
  const auto find_addresses = [&](int first) {
    addresses[(first + threadIdx.x) % (2 * kThreads)] = visible.row(min(first + threadIdx.x, count - 1));
  };
  // Calls use(place, layout, column) for this thread's octets of the tile that starts at key `first`.
  const auto for_own_octets = [&](int first, const auto& use) {
    const int key = threadIdx.x / kLanesPerKey;
    const int column = threadIdx.x % kLanesPerKey * 8;
    Bf16* place = tiles + first / kKeys % 2 * kTile + key * kStride<Positional> + column;
    const bool is_bf16 = attention.entries.fp8_width == 0 || visible.in_window(min(first + key, count - 1));
    if (is_bf16) {
#pragma unroll
      for (int i = 0; i < kKeyDim; i += 8 * kLanesPerKey) use(place + i, PagedCache{}, column + i);
    } else {
#pragma unroll 3
      for (int i = 0; i < kKeyDim; i += 8 * kLanesPerKey) use(place + i, attention.entries, column + i);
    }
  };
  const auto start_tile = [&](int first) {
    std::byte* row = addresses[(first + threadIdx.x / kLanesPerKey) % (2 * kThreads)];
    for_own_octets(first, [&](Bf16* place, const PagedCache& layout, int column) {
      fetch_octet(place, layout, row, column, true);
    });
  };
  find_addresses(0);
  __syncthreads();
  start_tile(0);

  uint4 own_queries[kKeyDim / 32];
#pragma unroll
  for (int i = 0; i < kKeyDim / 32; ++i) {
    const int column = half * kKeyDim / 2 + 16 * i + lane_index() % 4 * 2;
    const auto source = [&](int r) {
      return Positional == 0 || column < kMaxHeadDim
                 ? queries.row(index) + head_of(r) * kMaxHeadDim + column
                 : attention.positional_query(index, head_of(r)) + column - kMaxHeadDim;
    };
    own_queries[i] = {load_pair_as_bf16(source(0)), load_pair_as_bf16(source(1)), load_pair_as_bf16(source(0) + 8),
                      load_pair_as_bf16(source(1) + 8)};
  }

  const float log2_scale = attention.scale * kLog2E;
  RunningSoftmax<kMaxHeadDim / 16> softmax;
  if (attention.sinks != nullptr) {  // a sink is a key whose value is zero
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      softmax.peaks[r] = attention.sinks[head_of(r)] / attention.scale;
      softmax.totals[r] = lane_index() % 4 == 0 ? 1 : 0;
    }
  }
  for (int first = 0; first < count; first += kKeys) {
    const Bf16* tile = tiles + first / kKeys % 2 * kTile;
    await_copies();
    for_own_octets(first,
                   [](Bf16* place, const PagedCache& layout, int column) { widen_fetched(place, layout, column); });
    __syncthreads();
    if (first + kKeys < count) start_tile(first + kKeys);
    if (const int later = first + 2 * kKeys; later % kThreads == 0 && later < count) find_addresses(later);

    float scores[kKeys / 8][4] = {};
    const Bf16* keys = tile + half * kKeyDim / 2 + columns_first(kStride<Positional>);
#pragma unroll
    for (int i = 0; i < kKeyDim / 32; ++i) {
#pragma unroll
      for (int octet = 0; octet < kKeys / 8; octet += 2) {
        const uint4 both = load_matrices(keys + 8 * octet * kStride<Positional> + 16 * i);
        mma(scores[octet], own_queries[i], both.x, both.y);
        mma(scores[octet + 1], own_queries[i], both.z, both.w);
      }
    }
#pragma unroll
    for (int octet = 0; octet < kKeys / 8; ++octet) {
      half_scores[warp_index()][octet][lane_index()] = {scores[octet][0], scores[octet][1], scores[octet][2],
                                                        scores[octet][3]};
    }
    __syncthreads();
#pragma unroll
    for (int octet = 0; octet < kKeys / 8; ++octet) {
      const float4 other = half_scores[warp_index() ^ 1][octet][lane_index()];
      scores[octet][0] += other.x;
      scores[octet][1] += other.y;
      scores[octet][2] += other.z;
      scores[octet][3] += other.w;
    }

    if (first + kKeys > count) mask_scores(scores, {count - first, count - first});
    softmax.raise_peaks(scores, log2_scale);
    const Bf16* values = tile + half * kMaxHeadDim / 2 + rows_first(kStride<Positional>);
#pragma unroll
    for (int octet = 0; octet < kKeys / 8; octet += 2) {
      const uint4 weights = softmax.weigh(scores[octet], scores[octet + 1], log2_scale);
#pragma unroll
      for (int column = 0; column < kMaxHeadDim / 2; column += 16) {
        const uint4 both = load_transposed(values + 8 * octet * kStride<Positional> + column);
        mma(softmax.mixed[column / 8], weights, both.x, both.y);
        mma(softmax.mixed[column / 8 + 1], weights, both.z, both.w);
      }
    }
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float total = softmax.total(r);
    if (first_head + 8 * r >= attention.heads) continue;
    softmax.write(r, 1 / total, kMaxHeadDim / 2, out.row(index) + head_of(r) * kMaxHeadDim + half * kMaxHeadDim / 2);
  }
}

}  // namespace

// It never splits the keys, so it needs a block for each multiprocessor. With few heads most of a block would be idle.
bool suits_latent(const Queue& queue, const Attention& attention, const StepSegment& segment) {
  const bool fits = attention.kv_heads == 1 && attention.head_dim == kMaxHeadDim &&
                    (attention.positional_dim == 0 || attention.positional_dim == kMaxPositionalDim);
  return fits && attention.heads > 16 && segment.rows >= 4 &&
         segment.rows * ceil_div(attention.heads, kHeads) >= queue.multiprocessors;
}

void attend_latent(Queue queue, const Step& step, const Attention& attention, Rows queries, Rows out) {
  const bool positional = attention.positional_dim > 0;
  launch("latent attention", positional ? latent_kernel<kMaxPositionalDim> : latent_kernel<0>, queue,
         dim3(ceil_div(attention.heads, kHeads), step.count), kThreads,
         sizeof(Bf16) * 2 * kKeys * (positional ? kStride<kMaxPositionalDim> : kStride<0>), step, attention, queries,
         out);
  rotate_output(queue, step, attention, out);
}

}  // namespace tandem::cuda
