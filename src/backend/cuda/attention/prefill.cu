// Causal attention of one segment with grouped-query heads: FlashAttention-2 over the paged cache.

#include "backend/cuda/attention/entries.cuh"
#include "backend/cuda/attention/kernels.h"
#include "backend/cuda/attention/softmax.cuh"

namespace tandem::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kWidestHead = 256;
constexpr int kLeastSplitKeys = 512;
constexpr int kWantedBlocksPerMultiprocessor = 12;  // two run at once, so the last wave is a small part of the time

template <int Dim, int Positional>
struct Tiling {
  static constexpr int kWarpTiles = Dim <= 128 ? 2 : 1;  // of 16 rows; a lane has 128 registers for their sums
  static constexpr int kRows = kWarps * kWarpTiles * 16;
  static constexpr int kKeys = Dim <= 128 ? 64 : 32;
  static constexpr int kKeyStride = Dim + Positional + kRowPadding;
  static constexpr int kValueStride = Dim + kRowPadding;
  static constexpr size_t kSharedBytes = sizeof(Bf16) * ((kRows + kKeys) * kKeyStride + kKeys * kValueStride);
  static_assert(kPageTokens % kKeys == 0, "a tile of keys lies in one page");
};

// A thread's part in copying `Width` columns of `Keys` adjacent entries to shared memory.
template <int Keys, int Width, int Stride>
class TileCopy {
 public:
  // Columns from `width` on become zeros.
  __device__ TileCopy(Bf16* tile, int first_column, int width)
      : place_(tile + key() * Stride + column()), column_(first_column + column()), inside_(column() < width) {}

  // So do the entries from `count` on, which may hold anything.
  __device__ __forceinline__ void start(const PagedCache& cache, std::byte* first_entry, int count) const {
    const int stride = cache.entry_bytes();
    std::byte* entry = first_entry + key() * stride;
    const int left = inside_ ? count - key() : 0;
    if (cache.fp8_width == 0) {
#pragma unroll
      for (int i = 0; i < Keys; i += kPassKeys)
        copy_async(place_ + i * Stride, entry + column_ * sizeof(Bf16) + i * stride, i < left);
    } else {
#pragma unroll 2
      for (int i = 0; i < Keys; i += kPassKeys)
        fetch_octet(place_ + i * Stride, cache, entry + i * stride, column_, i < left);
    }
  }

  // After await_copies().
  __device__ __forceinline__ void finish(const PagedCache& cache) const {
    if (cache.fp8_width == 0) return;
#pragma unroll 4
    for (int i = 0; i < Keys; i += kPassKeys) widen_fetched(place_ + i * Stride, cache, column_);
  }

 private:
  static constexpr int kPassKeys = kThreads / (Width / 8);

  __device__ static int key() { return threadIdx.x / (Width / 8); }
  __device__ static int column() { return threadIdx.x % (Width / 8) * 8; }

  Bf16* place_;
  int column_;
  bool inside_;
};

struct Prefill {
  StepSegment segment;
  const int32_t* pages;  // the sequence's; null if its entries lie in order
  Attention attention;
  Rows queries;
  Rows out;
  int split_keys;
  Partials partials;
};

// The query heads of one key head are packed into rows: first those of the segment's first token, and so on. Grid x
// runs over tiles of such rows, the latest first, as they have the most keys. Grid y runs over key heads, and z over
// splits of the keys. With one split it writes `out`, and with more the partials.
//
// A warp has its own rows, and all warps share the keys. The values arrive while the scores are computed, and the next
// keys while the values are mixed. Heads shorter than Dim are padded with zeros.
template <int Dim, int Positional = 0>
__global__ void __launch_bounds__(kThreads) prefill_kernel(const __grid_constant__ Prefill job) {
  using T = Tiling<Dim, Positional>;
  extern __shared__ uint4 shared[];
  Bf16* query_tile = reinterpret_cast<Bf16*>(shared);
  Bf16* key_tile = query_tile + T::kRows * T::kKeyStride;
  Bf16* value_tile = key_tile + T::kKeys * T::kKeyStride;
  await_earlier_kernels();

  const Attention& attention = job.attention;
  const PagedCache& cache = attention.entries;
  const int dim = attention.head_dim;
  const int group = attention.heads / attention.kv_heads;
  const int rows = job.segment.rows * group;
  const int first_row = (gridDim.x - 1 - blockIdx.x) * T::kRows;
  const auto keys_of = [&](int row) { return job.segment.position + min(row, rows - 1) / group + 1; };
  const int begin = blockIdx.z * job.split_keys;
  const int end = min(begin + job.split_keys, keys_of(first_row + T::kRows - 1));
  const int seen_by_all = keys_of(first_row);
  const int warp_row = warp_index() * T::kWarpTiles * 16;

  const TileCopy<T::kKeys, Dim, T::kKeyStride> keys(key_tile, blockIdx.y * dim, dim);
  const TileCopy<T::kKeys, Dim, T::kValueStride> values(value_tile, attention.value_column + blockIdx.y * dim, dim);
  const auto page_of = [&](int key) { return job.pages != nullptr ? job.pages[key / kPageTokens] : key / kPageTokens; };
  const auto entry_at = [&](size_t page, int key) {
    return cache.base + page * cache.page_bytes + key % kPageTokens * cache.entry_bytes();
  };
  const auto start_keys = [&](std::byte* entry, int count) {
    keys.start(cache, entry, count);
    if constexpr (Positional > 0) {
      TileCopy<T::kKeys, Positional, T::kKeyStride>(key_tile + Dim, cache.width - attention.positional_dim,
                                                    attention.positional_dim)
          .start(cache, entry, count);
    }
  };
  std::byte* entry = nullptr;
  if (begin < end) start_keys(entry = entry_at(page_of(begin), begin), end - begin);

  constexpr int kOctets = (Dim + Positional) / 8;
#pragma unroll 4
  for (int i = threadIdx.x; i < T::kRows * kOctets; i += kThreads) {
    const int row = first_row + i / kOctets;
    const int column = i % kOctets * 8;
    const int head = blockIdx.y * group + row % group;
    const bool plain = Positional == 0 || column < Dim;
    *reinterpret_cast<uint4*>(query_tile + i / kOctets * T::kKeyStride + column) =
        load_as_bf16(plain ? job.queries.row(row / group) + head * dim + column
                           : attention.positional_query(row / group, head) + column - Dim,
                     row < rows && (plain ? column < dim : column - Dim < attention.positional_dim));
  }

  const float log2_scale = attention.scale * kLog2E;
  const Bf16* own_queries = query_tile + warp_row * T::kKeyStride + rows_first(T::kKeyStride);
  const Bf16* own_keys = key_tile + columns_first(T::kKeyStride);
  const Bf16* own_values = value_tile + rows_first(T::kValueStride);
  RunningSoftmax<Dim / 8> softmax[T::kWarpTiles];
  for (int first = begin; first < end; first += T::kKeys) {
    const int next = first + T::kKeys;
    const int next_page = page_of(min(next, end - 1));
    await_copies();
    keys.finish(cache);
    __syncthreads();
    values.start(cache, entry, end - first);

    float scores[T::kWarpTiles][T::kKeys / 8][4] = {};
#pragma unroll
    for (int column = 0; column < Dim + Positional; column += 16) {
      uint4 queries[T::kWarpTiles];
#pragma unroll
      for (int m = 0; m < T::kWarpTiles; ++m) queries[m] = load_matrices(own_queries + 16 * m * T::kKeyStride + column);
#pragma unroll
      for (int octet = 0; octet < T::kKeys / 8; octet += 2) {
        const uint4 both = load_matrices(own_keys + 8 * octet * T::kKeyStride + column);
#pragma unroll
        for (int m = 0; m < T::kWarpTiles; ++m) {
          mma(scores[m][octet], queries[m], both.x, both.y);
          mma(scores[m][octet + 1], queries[m], both.z, both.w);
        }
      }
    }

    await_copies();
    values.finish(cache);
    __syncthreads();
    if (next < end) start_keys(entry = entry_at(next_page, next), end - next);

    if (next > seen_by_all) {
#pragma unroll
      for (int m = 0; m < T::kWarpTiles; ++m) {
        const int row = first_row + warp_row + 16 * m + lane_index() / 4;
        mask_scores(scores[m], {keys_of(row) - first, keys_of(row + 8) - first});
      }
    }
#pragma unroll
    for (int m = 0; m < T::kWarpTiles; ++m) softmax[m].raise_peaks(scores[m], log2_scale);
#pragma unroll
    for (int octet = 0; octet < T::kKeys / 8; octet += 2) {
      uint4 weights[T::kWarpTiles];
#pragma unroll
      for (int m = 0; m < T::kWarpTiles; ++m)
        weights[m] = softmax[m].weigh(scores[m][octet], scores[m][octet + 1], log2_scale);
#pragma unroll
      for (int column = 0; column < Dim; column += 16) {
        const uint4 both = load_transposed(own_values + 8 * octet * T::kValueStride + column);
#pragma unroll
        for (int m = 0; m < T::kWarpTiles; ++m) {
          mma(softmax[m].mixed[column / 8], weights[m], both.x, both.y);
          mma(softmax[m].mixed[column / 8 + 1], weights[m], both.z, both.w);
        }
      }
    }
  }

#pragma unroll
  for (int i = 0; i < 2 * T::kWarpTiles; ++i) {
    const RunningSoftmax<Dim / 8>& own = softmax[i / 2];
    const float total = own.total(i % 2);
    const int row = first_row + warp_row + 8 * i + lane_index() / 4;
    if (row >= rows) continue;
    const int head = blockIdx.y * group + row % group;
    const size_t partial = (static_cast<size_t>(row / group) * gridDim.z + blockIdx.z) * attention.heads + head;
    const bool whole = gridDim.z == 1;
    if (!whole && lane_index() % 4 == 0)
      job.partials.peak_and_total[partial] = {own.peaks[i % 2] * attention.scale, total};
    own.write(i % 2, whole ? 1 / total : 1, dim,
              whole ? job.out.row(row / group) + head * dim : job.partials.values + partial * dim);
  }
}

template <int Dim, int Positional = 0>
void launch_prefill(Queue queue, Prefill job) {
  using T = Tiling<Dim, Positional>;
  const Attention& attention = job.attention;
  dim3 grid(ceil_div(job.segment.rows * (attention.heads / attention.kv_heads), T::kRows), attention.kv_heads);
  // Only the keys before the segment are seen by every row, and worth splitting.
  const size_t room = (queue.scratch_bytes - 2 * kScratchAlignment) / Partials::bytes_of_split(attention);
  const int wanted = queue.multiprocessors * kWantedBlocksPerMultiprocessor / (grid.x * grid.y);
  const int splits = lesser<size_t>(lesser(wanted, job.segment.position / kLeastSplitKeys), room / job.segment.rows);
  job.split_keys = round_up(ceil_div(job.segment.end(), greater(splits, 1)), T::kKeys);
  grid.z = job.partials.splits = ceil_div(job.segment.end(), job.split_keys);
  if (grid.z > 1) job.partials.take(queue, attention, static_cast<size_t>(job.segment.rows) * grid.z);
  launch("prefill attention", prefill_kernel<Dim, Positional>, queue, grid, kThreads, T::kSharedBytes, job);
  if (grid.z > 1) combine(queue, {}, attention, job.partials, job.out);
}

}  // namespace

// A launch of its own costs about as much as attend_decode() takes for 4,096 pairs of a row and a key.
bool suits_prefill(const Attention& attention, const StepSegment& segment) {
  const bool plain = attention.window.capacity == 0 && attention.sinks == nullptr &&
                     segment.end() <= attention.most_entries() && attention.entries.ratio == 1 &&
                     attention.positional_dim == 0;
  return plain && attention.head_dim <= kWidestHead && segment.rows >= 4 &&
         int64_t{segment.rows} * segment.end() > 4096;
}

void attend_prefill(Queue queue, const Step& step, const Attention& attention, Rows queries, Rows out) {
  const StepSegment& segment = step.segments[0];
  const int32_t* pages =
      step.page_table != nullptr ? step.page_table + static_cast<size_t>(segment.slot) * step.pages_per_slot : nullptr;
  const auto launcher = attention.positional_dim > 0 ? launch_prefill<128, kMaxPositionalDim>
                        : attention.head_dim <= 64   ? launch_prefill<64>
                        : attention.head_dim <= 128  ? launch_prefill<128>
                                                     : launch_prefill<kWidestHead>;
  launcher(queue, {segment, pages, attention, queries, out});
}

}  // namespace tandem::cuda
