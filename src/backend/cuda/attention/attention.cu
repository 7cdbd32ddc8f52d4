// Attention on tensor cores. A block takes 16 heads of one token, which share their keys. When that leaves the GPU
// idle, several blocks split the keys and a second kernel merges their softmaxes.

#include "backend/cuda/widening.cuh"

namespace tandem::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kHeadTile = 16;
constexpr int kKeyTile = 32;
constexpr int kPadding = 8;  // against bank conflicts
constexpr int kMaxSplits = kWarp;
constexpr int kBlocksPerMultiprocessor = kPartialHeadsPerMultiprocessor / kHeadTile;

// Unnormalised results, indexed [token, head, split].
struct Partials {
  float2* peak_and_total;
  float* values;  // [..., head_dim]
};

// Four 8 x 8 matrices; each lane names one row.
__device__ __forceinline__ uint4 load_matrices(const Bf16* row) {
  uint4 r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "r"(shared_address(row))
               : "memory");
  return r;
}

__device__ __forceinline__ uint4 load_transposed(const Bf16* row) {
  uint4 r;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
               : "r"(shared_address(row))
               : "memory");
  return r;
}

// FlashAttention over a token's window and paged cache entries, for GQA and MLA alike. `queries` and `out` are [tokens,
// heads * head_dim]. Grid x runs over (token, key head, tile of 16 query heads), and grid y over splits of the keys.
// With one split it writes `out`, and with more it writes `partials` for merge_kernel.
//
// Heads shorter than Dim are padded with zeros, and Positional is MLA's extra RoPE width. Keys pass through shared
// memory 32 at a time. Each warp scores 8 of them, then all warps take the whole softmax, and each accumulates a
// quarter of the values' dimensions.
template <int Dim, int Positional = 0>
__global__ void __launch_bounds__(kWarps* kWarp)
    attend_kernel(const __grid_constant__ Step step, const __grid_constant__ Attention attention, Rows queries,
                  Rows out, Partials partials) {
  constexpr int kKeyDim = Dim + Positional;
  constexpr int kStride = kKeyDim + kPadding;
  constexpr int kPieces = kKeyDim / 8;
  constexpr int kOctets = Dim / kWarps / 8;
  extern __shared__ uint4 shared[];
  __shared__ __align__(8) float scores[kHeadTile][kKeyTile + kPadding];
  await_earlier_kernels();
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
  const int index = blockIdx.x / (attention.kv_heads * group_tiles);
  const int kv_head = blockIdx.x / group_tiles % attention.kv_heads;
  const int head_in_group = blockIdx.x % group_tiles * kHeadTile;
  const int first_head = kv_head * group + head_in_group;
  const int heads = min(kHeadTile, group - head_in_group);

  const VisibleKeys visible(attention, step, index);
  const int split_keys = round_up(ceil_div<int>(visible.count(), gridDim.y), kKeyTile);
  const int begin = blockIdx.y * split_keys;
  const int end = min(begin + split_keys, visible.count());
  const auto partial_index = [&](int head) {
    return (static_cast<size_t>(index) * attention.heads + first_head + head) * gridDim.y + blockIdx.y;
  };
  if (begin >= end) {
    if (threadIdx.x < heads) partials.peak_and_total[partial_index(threadIdx.x)] = {-INFINITY, 0};
    return;
  }

  // Where a tile's column is in a key's head; negative for padding.
  const auto in_head = [&](int column) {
    if (Positional == 0 || column < Dim) return column < dim ? column : -1;
    return column - Dim < attention.positional_dim ? dim + column - Dim : -1;
  };
#pragma unroll
  for (int i = threadIdx.x; i < kHeadTile * kPieces; i += kWarps * kWarp) {
    const int head = first_head + i / kPieces;
    const int column = i % kPieces * 8;
    const float* source = Positional == 0 || column < Dim ? queries.row(index) + head * dim + column
                                                          : attention.positional_query(index, head) + column - Dim;
    *reinterpret_cast<uint4*>(query_tile + i / kPieces * kStride + column) =
        load_as_bf16(source, i / kPieces < heads && in_head(column) >= 0);
  }

  // For heads g and g + 8. The sink is a key whose value is zero. Each of a head's four lanes has a part of its total.
  float peaks[2];
  float totals[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const bool sink = attention.sinks != nullptr && blockIdx.y == 0 && g + 8 * r < heads;
    peaks[r] = sink ? attention.sinks[first_head + g + 8 * r] : -INFINITY;
    totals[r] = sink && t == 0 ? 1 : 0;
  }
  float mixed[kOctets][4] = {};

  for (int first = begin; first < end; first += kKeyTile) {
    const auto my_row = reinterpret_cast<uintptr_t>(visible.row(min(first + warp * 8 + lane % 8, end - 1)));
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
#pragma unroll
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
    await_copies();
    __syncwarp();

    float products[2][4] = {};
#pragma unroll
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
    const bool whole = gridDim.y == 1;
    if (!whole && warp == 0 && t == 0) partials.peak_and_total[partial_index(head)] = {peaks[r], total};
    float* target = whole ? out.row(index) + (first_head + head) * dim : partials.values + partial_index(head) * dim;
    const float factor = whole ? 1 / total : 1;
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const int column = (warp * kOctets + octet) * 8 + 2 * t;
      if (column >= dim) continue;
      *reinterpret_cast<float2*>(target + column) = {mixed[octet][2 * r] * factor, mixed[octet][2 * r + 1] * factor};
    }
  }
}

// Combines the splits of attend_kernel, rescaling each from its own softmax maximum to the common one. A block takes
// one head of one token, with a thread for each dimension. A lane holds one split's weight, hence kMaxSplits. Splits
// that had no keys come last, and are skipped.
__global__ void merge_kernel(Partials partials, int splits, int dim, Rows out) {
  await_earlier_kernels();
  const size_t first = (static_cast<size_t>(blockIdx.x) * gridDim.y + blockIdx.y) * splits;
  const float2 mine = lane_index() < splits ? partials.peak_and_total[first + lane_index()] : float2{-INFINITY, 0};
  const int used = __popc(__ballot_sync(kAllLanes, mine.y != 0));
  const float decay = __expf(mine.x - warp_reduce(mine.x, Max{}));
  const float weight = decay / warp_reduce(decay * mine.y, Sum{});
  const int column = min(threadIdx.x, dim - 1);
  float sum = 0;
#pragma unroll 8
  for (int split = 0; split < used; ++split) {
    sum += __shfl_sync(kAllLanes, weight, split) * partials.values[(first + split) * dim + column];
  }
  if (threadIdx.x < dim) out.row(blockIdx.x)[blockIdx.y * dim + column] = sum;
}

}  // namespace

void attend(Queue queue, const Step& step, const Attention& attention, Rows queries, Rows out) {
  require(vectorizable(queries) && vectorizable(out), "rows of attention are aligned");
  const int dim = attention.head_dim;
  const int blocks = step.count * attention.kv_heads * ceil_div(attention.heads / attention.kv_heads, kHeadTile);
  int most_keys = attention.entries.entries_at(step.position_limit - 1);
  if (attention.selected != nullptr) most_keys = lesser(most_keys, attention.max_selected);
  most_keys += lesser(attention.window.capacity, step.position_limit);
  const int splits = greater(1, lesser(lesser(kMaxSplits, ceil_div(most_keys, kKeyTile)),
                                       queue.multiprocessors * kBlocksPerMultiprocessor / blocks));
  Partials partials{};
  if (splits > 1) {
    const size_t count = static_cast<size_t>(step.count) * attention.heads * splits;
    partials = {queue.take<float2>(count), queue.take<float>(count * dim)};
  }

  constexpr int kWidest = kMaxHeadDim + kMaxPositionalDim;
  const int padded = attention.positional_dim > 0 ? kWidest : dim <= 64 ? 64 : dim <= 128 ? 128 : kMaxHeadDim;
  const auto kernel = padded == 64        ? attend_kernel<64>
                      : padded == 128     ? attend_kernel<128>
                      : padded == kWidest ? attend_kernel<kMaxHeadDim, kMaxPositionalDim>
                                          : attend_kernel<kMaxHeadDim>;
  const size_t rows = kHeadTile + (attention.value_column != 0 ? 2 : 1) * kKeyTile;
  launch("attention", kernel, queue, dim3(blocks, splits), kWarps * kWarp, rows * (padded + kPadding) * sizeof(Bf16),
         step, attention, queries, out, partials);
  if (splits > 1) {
    launch("merging attention", merge_kernel, queue, dim3(step.count, attention.heads), round_up(dim, kWarp), 0,
           partials, splits, dim, out);
  }
}

}  // namespace tandem::cuda
