// Decode attention. A block takes 16 heads of one token, which share their keys. To keep the GPU busy, the keys of each
// token are split over several blocks, the more the longer they are.

#include "backend/cuda/attention/entries.cuh"
#include "backend/cuda/attention/kernels.h"

namespace tandem::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kHeadTile = 16;
constexpr int kKeyTile = 32;
constexpr int kBlocksPerMultiprocessor = kPartialHeadsPerMultiprocessor / kHeadTile;
constexpr int kMostRowsToSplit = 512;  // each block looks at them all

// What a block works on.
struct Assignment {
  int row = -1;  // negative for nothing
  int split = 0;
  SplitRange splits{0, 1};
};

__device__ __forceinline__ int keys_per_split(int keys, int splits) {
  return round_up(ceil_div(keys, splits), kKeyTile);
}

// A graph is replayed with other lengths, so the blocks share out the rows by themselves. The first `places` of grid y
// go to the rows in proportion to their keys. A row that would get fewer than two is not split, and has its own place
// after those. Every warp works this out alone.
__device__ Assignment find_assignment(const Step& step, const Attention& attention, int places) {
  const int place = blockIdx.y;
  if (places == 0) return {place};
  const auto keys_of = [&](int row) { return row < step.count ? VisibleKeys(attention, step, row).count() : 0; };
  if (step.count == 1) {
    const int keys = keys_of(0);
    const int splits = keys > kKeyTile ? ceil_div(keys, keys_per_split(keys, places)) : 1;
    return {place < splits ? 0 : -1, place, {0, splits}};
  }
  unsigned all_keys = 0;
  for (int row = lane_index(); row < step.count; row += kWarp) all_keys += keys_of(row);
  const int share = max(ceil_div<unsigned>(warp_reduce(all_keys, Sum{}), places), 1);
  const auto places_of = [&](int row) {
    const int keys = keys_of(row);
    return keys >= 2 * share && keys > kKeyTile ? ceil_div(keys, keys_per_split(keys, keys / share)) : 0;
  };
  if (place >= places) return {places_of(place - places) == 0 ? place - places : -1};

  for (int first_row = 0, taken = 0; first_row < step.count; first_row += kWarp) {
    const int own = places_of(first_row + lane_index());
    const int end = taken + warp_inclusive_sum(own);
    if (const unsigned beyond = __ballot_sync(kAllLanes, place < end); beyond != 0) {
      const int lane = __ffs(beyond) - 1;
      const int first = __shfl_sync(kAllLanes, end - own, lane);
      return {first_row + lane, place - first, {first, __shfl_sync(kAllLanes, own, lane)}};
    }
    taken = __shfl_sync(kAllLanes, end, kWarp - 1);
  }
  return {};
}

// FlashAttention over a token's window and paged cache entries, for GQA and MLA alike. Grid x runs over (key head, tile
// of 16 query heads), and grid y over the places of find_assignment(). A row with one split goes straight to `out`.
//
// Heads shorter than Dim are padded with zeros, and Positional is MLA's extra RoPE width. Keys pass through shared
// memory 32 at a time. Each warp scores 8 of them, then all warps take the whole softmax, and each accumulates a
// quarter of the values' dimensions.
template <int Dim, int Positional = 0>
__global__ void __launch_bounds__(kWarps* kWarp)
    decode_kernel(const __grid_constant__ Step step, const __grid_constant__ Attention attention, Rows queries,
                  Rows out, Partials partials) {
  constexpr int kKeyDim = Dim + Positional;
  constexpr int kStride = kKeyDim + kRowPadding;
  constexpr int kPieces = kKeyDim / 8;
  constexpr int kOctets = Dim / kWarps / 8;
  extern __shared__ uint4 shared[];
  __shared__ __align__(8) float scores[kHeadTile][kKeyTile + kRowPadding];
  Bf16* query_tile = reinterpret_cast<Bf16*>(shared);
  Bf16* key_tile = query_tile + kHeadTile * kStride;
  Bf16* value_tile = attention.value_column != 0 ? key_tile + kKeyTile * kStride : key_tile;

  const int lane = lane_index();
  const int warp = warp_index();
  const int g = lane / 4;
  const int t = lane % 4;
  const int dim = attention.head_dim;
  const int group = attention.heads / attention.kv_heads;
  const int group_tiles = ceil_div(group, kHeadTile);
  const int kv_head = blockIdx.x / group_tiles;
  const int head_in_group = blockIdx.x % group_tiles * kHeadTile;
  const int first_head = kv_head * group + head_in_group;
  const int heads = min(kHeadTile, group - head_in_group);

  const Assignment own = find_assignment(step, attention, gridDim.y - step.count);
  const int index = own.row;
  if (index < 0) return await_earlier_kernels();
  const VisibleKeys visible(attention, step, index);
  const int split_keys = keys_per_split(visible.count(), own.splits.count);
  const int begin = own.split * split_keys;
  const int end = min(begin + split_keys, visible.count());
  const auto partial_index = [&](int head) {
    return static_cast<size_t>(blockIdx.y) * attention.heads + first_head + head;
  };

  // Where a tile's column is in a key's head; negative for padding.
  const auto in_head = [&](int column) {
    if (Positional == 0 || column < Dim) return column < dim ? column : -1;
    return column - Dim < attention.positional_dim ? dim + column - Dim : -1;
  };
  const auto load_queries = [&] {
    constexpr int kOwn = kHeadTile * kPieces / (kWarps * kWarp);
    static_assert(kHeadTile * kPieces % (kWarps * kWarp) == 0);
    uint4 loaded[kOwn];
#pragma unroll
    for (int n = 0; n < kOwn; ++n) {
      const int i = n * kWarps * kWarp + threadIdx.x;
      const int head = first_head + i / kPieces;
      const int column = i % kPieces * 8;
      const float* source = Positional == 0 || column < Dim ? queries.row(index) + head * dim + column
                                                            : attention.positional_query(index, head) + column - Dim;
      loaded[n] = load_as_bf16(source, i / kPieces < heads && in_head(column) >= 0);
    }
#pragma unroll
    for (int n = 0; n < kOwn; ++n) {
      const int i = n * kWarps * kWarp + threadIdx.x;
      *reinterpret_cast<uint4*>(query_tile + i / kPieces * kStride + i % kPieces * 8) = loaded[n];
    }
  };

  // For heads g and g + 8. The sink is a key whose value is zero. Each of a head's four lanes has a part of its total.
  float peaks[2];
  float totals[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const bool sink = attention.sinks != nullptr && own.split == 0 && g + 8 * r < heads;
    peaks[r] = sink ? attention.sinks[first_head + g + 8 * r] : -INFINITY;
    totals[r] = sink && t == 0 ? 1 : 0;
  }
  float mixed[kOctets][4] = {};

  // Each tile's addresses are found a tile ahead. Only selected ones have to wait for the kernel before.
  const auto find_row = [&](int first) {
    return reinterpret_cast<uintptr_t>(visible.row(min(first + warp * 8 + lane % 8, end - 1)));
  };
  if (visible.are_selected()) await_earlier_kernels();
  uintptr_t next_row = begin < end ? find_row(begin) : 0;
  if (!visible.are_selected()) await_earlier_kernels();
  if (partials.of_row != nullptr && own.split == 0 && blockIdx.x == 0 && threadIdx.x == 0)
    partials.of_row[index] = own.splits;

  for (int first = begin; first < end; first += kKeyTile) {
    const uintptr_t my_row = next_row;
    // Calls copy(target, key, row, column, valid) for this lane's part of piece i of the warp's eight keys.
    const auto copy_piece = [&](int i, const auto& copy) {
      auto* row = reinterpret_cast<std::byte*>(__shfl_sync(kAllLanes, my_row, i / kPieces));
      const int key = warp * 8 + i / kPieces;
      const int offset = key * kStride + i % kPieces * 8;
      const int column = in_head(i % kPieces * 8);
      const int source = kv_head * dim + max(column, 0);
      copy(key_tile + offset, key, row, source, column >= 0);
      if (attention.value_column != 0)
        copy(value_tile + offset, key, row, source + attention.value_column, column >= 0);
    };
    __syncthreads();
    if (attention.entries.fp8_width == 0) {
#pragma unroll 2
      for (int i = lane; i < 8 * kPieces; i += kWarp) {
        copy_piece(i, [&](Bf16* target, int /*key*/, std::byte* row, int column, bool valid) {
          copy_async(target, row + column * sizeof(Bf16), valid);
        });
      }
    } else {
#pragma unroll 4
      for (int i = lane; i < 8 * kPieces; i += kWarp) {
        copy_piece(i, [&](Bf16* target, int key, std::byte* row, int column, bool valid) {
          const PagedCache layout = visible.in_window(min(first + key, end - 1)) ? PagedCache{} : attention.entries;
          *reinterpret_cast<uint4*>(target) = valid ? load_octet(layout, row, column) : uint4{};
        });
      }
    }
    if (first == begin) load_queries();
    if (first + kKeyTile < end) next_row = find_row(first + kKeyTile);
    await_copies();
    __syncthreads();

    float products[2][4] = {};
#pragma unroll 2
    for (int column = 0; column < kKeyDim; column += 32) {
      const uint4 keys = load_matrices(key_tile + (warp * 8 + lane % 8) * kStride + column + lane / 8 * 8);
      const Bf16* query = query_tile + lane % 16 * kStride + column + lane / 16 * 8;
      mma(products[0], load_matrices(query), keys.x, keys.y);
      mma(products[1], load_matrices(query + 16), keys.z, keys.w);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = warp * 8 + 2 * t + i % 2;
      scores[g + i / 2 * 8][key] = first + key < end ? (products[0][i] + products[1][i]) * attention.scale : -INFINITY;
    }
    __syncthreads();

    uint32_t weights[2][4];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float2 pairs[4];
      float peak = peaks[r];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs[i] = *reinterpret_cast<const float2*>(&scores[g + 8 * r][8 * i + 2 * t]);
        peak = fmaxf(peak, fmaxf(pairs[i].x, pairs[i].y));
      }
      peak = warp_reduce<4>(peak, Max{});
      const float decay = __expf(peaks[r] - peak);
      peaks[r] = peak;
      totals[r] *= decay;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float low = __expf(pairs[i].x - peak);
        const float high = __expf(pairs[i].y - peak);
        totals[r] += low + high;
        weights[r][i] = pack_bf16(low, high);
      }
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        mixed[octet][2 * r] *= decay;
        mixed[octet][2 * r + 1] *= decay;
      }
    }
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const uint4 values = load_transposed(value_tile + lane * kStride + (warp * kOctets + octet) * 8);
      mma(mixed[octet], {weights[0][0], weights[1][0], weights[0][1], weights[1][1]}, values.x, values.y);
      mma(mixed[octet], {weights[0][2], weights[1][2], weights[0][3], weights[1][3]}, values.z, values.w);
    }
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float total = warp_reduce<4>(totals[r], Sum{});
    const int head = g + 8 * r;
    if (head >= heads) continue;
    const bool whole = own.splits.count == 1;
    if (!whole && warp == 0 && t == 0) partials.peak_and_total[partial_index(head)] = {peaks[r], total};
    float* target = whole ? out.row(index) + (first_head + head) * dim : partials.values + partial_index(head) * dim;
    const float factor = whole ? __fdividef(1, total) : 1;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const int column = (warp * kOctets + octet) * 8 + 2 * t;
      if (column >= dim) continue;
      *reinterpret_cast<float2*>(target + column) = {mixed[octet][2 * r] * factor, mixed[octet][2 * r + 1] * factor};
    }
  }
}

}  // namespace

void attend_decode(Queue queue, const Step& step, const Attention& attention, Rows queries, Rows out) {
  const int dim = attention.head_dim;
  const int head_tiles = attention.kv_heads * ceil_div(attention.heads / attention.kv_heads, kHeadTile);
  const int most_keys = lesser(attention.entries.entries_at(step.position_limit - 1), attention.most_entries()) +
                        lesser(attention.window.capacity, step.position_limit);
  const int most_splits = ceil_div(most_keys, kKeyTile);
  // Rows' shares of the places are rounded down, so several rows get twice as many as they could use.
  int places = lesser<int64_t>(queue.multiprocessors * kBlocksPerMultiprocessor / head_tiles,
                               int64_t{2 * step.count - 1} * most_splits);
  if (places < 2 || most_splits < 2 || step.count > kMostRowsToSplit) places = 0;
  Partials partials{.splits = lesser(places, most_splits)};
  if (places > 0) {
    partials.of_row = queue.take<SplitRange>(step.count);
    partials.take(queue, attention, places);
  }

  constexpr int kWidest = kMaxHeadDim + kMaxPositionalDim;
  const int padded = attention.positional_dim > 0 ? kWidest
                     : dim <= 64                  ? 64
                     : dim <= 128                 ? 128
                     : dim <= 256                 ? 256
                                                  : 512;
  const auto kernel = padded == 64        ? decode_kernel<64>
                      : padded == 128     ? decode_kernel<128>
                      : padded == 256     ? decode_kernel<256>
                      : padded == kWidest ? decode_kernel<kMaxHeadDim, kMaxPositionalDim>
                                          : decode_kernel<kMaxHeadDim>;
  const size_t rows = kHeadTile + (attention.value_column != 0 ? 2 : 1) * kKeyTile;
  launch("decode attention", kernel, queue, dim3(head_tiles, places + step.count), kWarps * kWarp,
         rows * (padded + kRowPadding) * sizeof(Bf16), step, attention, queries, out, partials);
  if (places > 0) {
    combine(queue, step, attention, partials, out);
  } else {
    rotate_output(queue, step, attention, out);
  }
}

}  // namespace tandem::cuda
