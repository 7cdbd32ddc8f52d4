#pragma once

// How each format's blocks become tensor-core operands. Lane (g, t) takes quad t of both halves of a block, in panel
// rows 2g and 2g + 1. Codes are widened to BF16 exactly, and scales multiply the FP32 sums, so no weight is rounded.

#include <concepts>

#include "backend/cuda/widening.cuh"
#include "formats/catalog.h"

namespace tandem::cuda {

// Stands for the formats that have no kernels of their own. Their decoders are called through a switch.
struct AnyIntegerFormat {
  static constexpr int kGroups = 2;
  static constexpr bool kHasOffset = true;
};

template <class F, class... Formats>
concept OneOf = (std::same_as<F, Formats> || ...);

// A lane's codes are whole words, few enough to wait in registers.
template <class F>
concept HeldFormat = OneOf<F, Bf16Format, Fp8Format, Fp8RowsFormat, Mxfp8Format, Mxfp4Format, Nvfp4Format, Int4Format,
                           Int4RowsFormat, Int8RowsFormat, Q80Format>;

template <HeldFormat F>
inline constexpr int kChunkBytes = F::kSpanWords * (4 / F::kSpanBlocks) * kLineBytes;

template <class F>
concept HasOwnKernels = HeldFormat<F> || OneOf<F, F16Format, F32Format, Q4KFormat, Q6KFormat>;

// It has no scales, or a code times its block's scale is exact in BF16. A GEMM then need not scale its sums.
template <class F>
concept FoldsScales = OneOf<F, Bf16Format, F16Format, F32Format, Mxfp8Format, Mxfp4Format, Nvfp4Format>;

// A weight is the sum of this many BF16 numbers.
template <class F>
inline constexpr int kTerms = std::same_as<F, F32Format>   ? 3
                              : std::same_as<F, F16Format> ? 2
                                                           : 1;

// A lane's eight weights of a block in each of its two rows, as BF16 and not yet scaled.
template <class F>
struct Codes {
  uint4 rows[2][kTerms<F>];
};

// The scales and offsets that go with those weights.
template <class F>
struct Scales {
  float factors[2][F::kGroups];  // by row
  float offsets[2][F::kGroups];
};

// A lane's four cells of the result, apart for each group.
template <class F>
struct Sums {
  float of[F::kGroups][4] = {};

  __device__ __forceinline__ void add(uint4 upper, uint4 lower, uint4 x) {
    mma(of[0], {upper.x, lower.x, upper.y, lower.y}, x.x, x.y);
    mma(of[F::kGroups - 1], {upper.z, lower.z, upper.w, lower.w}, x.z, x.w);
  }
};

template <class F>
__device__ __forceinline__ Sums<F> multiply(const Codes<F>& codes, uint4 x) {
  Sums<F> products;
#pragma unroll
  for (int term = kTerms<F> - 1; term >= 0; --term) products.add(codes.rows[0][term], codes.rows[1][term], x);
  return products;
}

// The sums of the activations in each group, which a format's offsets are multiplied by.
template <class F>
__device__ __forceinline__ Sums<F> sum_inputs(uint4 x) {
  constexpr uint4 kOnes{kBf16Ones, kBf16Ones, kBf16Ones, kBf16Ones};
  Sums<F> sums;
  if constexpr (F::kHasOffset) sums.add(kOnes, kOnes, x);
  return sums;
}

template <class F>
__device__ __forceinline__ void add_scaled(float (&sums)[4], const Sums<F>& products, const Sums<F>& inputs,
                                           const Scales<F>& scales) {
#pragma unroll
  for (int i = 0; i < 4 * F::kGroups; ++i) {
    const int group = i / 4;
    const int cell = i % 4;
    sums[cell] += products.of[group][cell] * scales.factors[cell / 2][group];
    if constexpr (F::kHasOffset) sums[cell] += inputs.of[group][cell] * scales.offsets[cell / 2][group];
  }
}

inline constexpr int kChunkBlocks = 4;
inline constexpr int kChunkColumns = kChunkBlocks * kBlockColumns;

// Where a chunk, which is four blocks of 32 columns, lies in a panel.
struct ChunkPlace {
  const Matrix& shape;
  const std::byte* panel;
  int index;

  [[nodiscard]] __device__ bool has_block(int i) const {
    return (index * kChunkBlocks + i) * kBlockColumns < shape.columns;
  }
  [[nodiscard]] __device__ unsigned block(int i) const { return static_cast<unsigned>(index) * kChunkBlocks + i; }
};

__device__ __forceinline__ int first_row() { return lane_index() / 4 * 2; }

// One of a lane's two rows. Both come from one load.
template <int Row>
struct RowOfPair : ScalarLanes {
  __device__ __forceinline__ static Word load(const std::byte* address) {
    __builtin_assume(__isGlobal(address));
    const uint2 both = *reinterpret_cast<const uint2*>(address);
    return Row == 0 ? both.x : both.y;
  }
};

// Calls use(0, first row) and use(1, second row).
template <class F, class Use>
__device__ __forceinline__ void with_rows(const Matrix& shape, const std::byte* panel, unsigned block, Use use) {
  use(0, PanelRow<F, RowOfPair<0>>(shape, panel, first_row(), block));
  use(1, PanelRow<F, RowOfPair<1>>(shape, panel, first_row(), block));
}

// Into `scales`, which may have more groups than the format, and offsets where it has none.
template <class F, class Row, class Target>
__device__ __forceinline__ void read_scales(const Row& row, int which, float step, Scales<Target>& scales) {
#pragma unroll
  for (int group = 0; group < Target::kGroups; ++group) {
    scales.factors[which][group] = F::scale(row, group) * step;
    scales.offsets[which][group] = 0;
    if constexpr (F::kHasOffset) scales.offsets[which][group] = F::offset(row, group);
  }
}

// A lane's share of four blocks. Loading and widening are apart, so that several loads can be in flight. A block beyond
// the panel's end has finite values, and its inputs are zeros.
template <class F>
class Chunk;

template <HeldFormat F>
class Chunk<F> {
 public:
  __device__ __forceinline__ void load_block(const ChunkPlace& at, int i) {
    if (!at.has_block(i)) return;
    read_codes(span(at), i, load_pair);
    if (kTrailingScales > 1) load_trailing(at, i);
  }

  __device__ __forceinline__ void load_scales(const ChunkPlace& at) {
    if (!at.has_block(0)) return;
    read_leads(span(at), load_pair);
    if (kTrailingScales == 1) load_trailing(at, 0);
  }

  // What read_copy() leaves out.
  __device__ __forceinline__ void load_all_trailing(const ChunkPlace& at) {
#pragma unroll
    for (int i = 0; i < kTrailingScales; ++i) {
      if (i == 0 || at.has_block(i)) load_trailing(at, i);
    }
  }
  __device__ __forceinline__ void take_trailing(const Chunk& other) {
#pragma unroll
    for (int i = 0; i < 2 * kTrailingScales; ++i) trailing_[i % 2][i / 2] = other.trailing_[i % 2][i / 2];
  }

  // Takes all but the trailing scales from a copy of the chunk in shared memory.
  __device__ __forceinline__ void read_copy(const std::byte* copy) {
    const auto read = [](const std::byte* address) { return *reinterpret_cast<const uint2*>(address); };
    read_leads(copy + 4 * first_row(), read);
#pragma unroll
    for (int i = 0; i < kChunkBlocks; ++i) read_codes(copy + 4 * first_row(), i, read);
  }

  __device__ __forceinline__ void load_trailing(const ChunkPlace& at, int i) {
    const std::byte* scales = at.panel + static_cast<uint32_t>(F::trailing_scale_offset(at.shape, at.block(i)));
    if constexpr (F::kTrailer == Trailer::kRowScales) {
      const uint2 both = __ldcg(reinterpret_cast<const uint2*>(scales + 4 * first_row()));
      trailing_[0][i] = __uint_as_float(both.x);
      trailing_[1][i] = __uint_as_float(both.y);
    } else {
      trailing_[0][i] = trailing_[1][i] = __ldcg(reinterpret_cast<const float*>(scales));
    }
  }

  __device__ __forceinline__ Codes<F> codes(const ChunkPlace& /*at*/, int i) const {
    return {{{widen(words_[i][0])}, {widen(words_[i][1])}}};
  }

  __device__ __forceinline__ Scales<F> scales(const ChunkPlace& /*at*/, int i) const {
    Scales<F> scales;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      HeldRow held{{}, leads_[row][0], leads_[row][1], trailing_[row][0], static_cast<unsigned>(i)};
#pragma unroll
      for (int block = 1; block < kTrailingScales; ++block)
        held.trailing = i == block ? trailing_[row][block] : held.trailing;
      read_scales<F>(held, row, 1, scales);
    }
    return scales;
  }

  // Multiplies block i's codes by their scales, but for row_scale().
  __device__ __forceinline__ void fold_scales(int i, Codes<F>& codes) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const HeldRow held{{}, leads_[row][0], leads_[row][1], 1, static_cast<unsigned>(i)};
      const auto pair = [&](int half) { return permute_bytes(__float_as_uint(F::scale(held, half)), 0, 0x3232); };
      uint4& own = codes.rows[row][0];
      own = {multiply_pairs(own.x, pair(0)), multiply_pairs(own.y, pair(0)), multiply_pairs(own.z, pair(1)),
             multiply_pairs(own.w, pair(1))};
    }
  }
  [[nodiscard]] __device__ __forceinline__ float row_scale(int row) const { return trailing_[row][0]; }

 protected:
  static constexpr int kWords = F::kBlockWords / 4;
  static constexpr int kTrailingScales = F::kTrailer == Trailer::kNone                              ? 0
                                         : F::kTrailer == Trailer::kRowScales && F::kLeadWords == 0 ? kChunkBlocks
                                                                                                    : 1;

  struct HeldRow : ScalarLanes {
    Word first;
    Word second;
    float trailing;
    unsigned block;

    __device__ Word operator[](unsigned word) const { return F::kLeadWords == 1 || word == 0 ? first : second; }
    [[nodiscard]] __device__ float trailing_scale() const { return trailing; }
  };

  __device__ static const std::byte* span(const ChunkPlace& at) {
    return at.panel + (static_cast<uint32_t>(F::span_offset(kChunkBlocks)) * at.index + 4 * first_row());
  }
  __device__ static uint2 load_pair(const std::byte* address) { return __ldg(reinterpret_cast<const uint2*>(address)); }

  template <class Read>
  __device__ __forceinline__ void read_leads(const std::byte* span, const Read& read) {
#pragma unroll
    for (int word = 0; word < F::kLeadWords; ++word) {
      const uint2 both = read(span + word * kLineBytes);
      leads_[0][word] = both.x;
      leads_[1][word] = both.y;
    }
  }

  template <class Read>
  __device__ __forceinline__ void read_codes(const std::byte* span, int i, const Read& read) {
    constexpr int kQuadWords = (kWords + 1) / 2;
    const std::byte* lines = span + (F::kLeadWords + 4 * kWords * i + lane_index() % 4 * kQuadWords) * kLineBytes;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const uint2 both = read(lines + (word / kQuadWords * 4 * kQuadWords + word % kQuadWords) * kLineBytes);
      words_[i][0][word] = both.x;
      words_[i][1][word] = both.y;
    }
  }

  __device__ __forceinline__ static uint4 widen(const uint32_t (&words)[kWords]) {
    if constexpr (kWords == 4) {
      return {words[0], words[1], words[2], words[3]};
    } else if constexpr (F::kIsFloat) {
      return join(widen_e4m3(words[0]), widen_e4m3(words[1]));
    } else if constexpr (kWords == 2) {
      return join(widen_integers<128>(words[0] ^ 0x80808080), widen_integers<128>(words[1] ^ 0x80808080));
    } else if constexpr (OneOf<F, Mxfp4Format, Nvfp4Format>) {
      return join(widen_e2m1(words[0] & kLowNibbles), widen_e2m1(words[0] >> 4 & kLowNibbles));
    } else {
      return join(widen_integers<8>(words[0] & kLowNibbles), widen_integers<8>(words[0] >> 4 & kLowNibbles));
    }
  }

  uint32_t words_[kChunkBlocks][2][kWords] = {};
  uint32_t leads_[2][2] = {};
  float trailing_[2][kChunkBlocks] = {};
};

// For formats that do not fit in registers. Loading only prefetches the chunk, and its bytes are read when they are
// decoded.
struct PrefetchedChunk {
  __device__ void load_block(const ChunkPlace& /*at*/, int /*i*/) {}

  // Two chunks may share a span's words.
  __device__ __forceinline__ void load_scales(const ChunkPlace& at) {
    const uint32_t bytes = at.shape.panel_bytes / ceil_div(at.shape.columns, kChunkColumns);
    const uint32_t end = min(((at.index | 1) + 1) * bytes, at.shape.panel_bytes);
#pragma unroll 1
    for (uint32_t offset = at.index * bytes + lane_index() * kLineBytes; offset < end; offset += kWarp * kLineBytes) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(at.panel + offset));
    }
  }
};

template <class F>
  requires(HasOwnKernels<F> && !HeldFormat<F>)
class Chunk<F> : public PrefetchedChunk {
 public:
  __device__ __forceinline__ Codes<F> codes(const ChunkPlace& at, int i) const {
    const int t = lane_index() % 4;
    Codes<F> codes;
    with_rows<F>(
        at.shape, at.panel, F::kIsFloat && !at.has_block(i) ? 0 : at.block(i), [&](int which, const auto& row) {
          if constexpr (F::kIsFloat) {
            uint32_t pairs[4][kTerms<F>];
#pragma unroll
            for (int pair = 0; pair < 4; ++pair) {
              const int column = pair / 2 * 16 + 4 * t + pair % 2 * 2;
              split(F::value(row, column), F::value(row, column + 1), pairs[pair]);
            }
#pragma unroll
            for (int k = 0; k < kTerms<F>; ++k)
              codes.rows[which][k] = {pairs[0][k], pairs[1][k], pairs[2][k], pairs[3][k]};
          } else {
            codes.rows[which][0] =
                join(widen_integers<F::kZero>(F::quad(row, 0, t)), widen_integers<F::kZero>(F::quad(row, 1, t)));
          }
        });
    return codes;
  }

  __device__ __forceinline__ Scales<F> scales(const ChunkPlace& at, int i) const {
    Scales<F> scales;
    with_rows<F>(at.shape, at.panel, at.block(i),
                 [&](int which, const auto& row) { read_scales<F>(row, which, F::kStep, scales); });
    return scales;
  }

 private:
  // Each term takes the next eight significant bits.
  __device__ __forceinline__ static void split(float low, float high, uint32_t (&terms)[kTerms<F>]) {
#pragma unroll
    for (uint32_t& term : terms) {
      term = permute_bytes(__float_as_uint(low), __float_as_uint(high), 0x7632);
      low -= __uint_as_float(term << 16);
      high -= __uint_as_float(term & 0xffff0000);
    }
  }
};

template <>
class Chunk<AnyIntegerFormat> : public PrefetchedChunk {
 public:
  __device__ __forceinline__ Codes<AnyIntegerFormat> codes(const ChunkPlace& at, int i) const {
    const uint4 quads = quads_around_128(at.shape.format, at.panel, at.block(i));
    return {{{join(widen_integers<128>(quads.x), widen_integers<128>(quads.y))},
             {join(widen_integers<128>(quads.z), widen_integers<128>(quads.w))}}};
  }
  __device__ __forceinline__ Scales<AnyIntegerFormat> scales(const ChunkPlace& at, int i) const {
    return scales_of(at.shape.format, at.panel, at.block(i));
  }

 private:
  // None of these formats has a trailer, so their shape does not matter.
  __device__ __noinline__ static uint4 quads_around_128(Format format, const std::byte* panel, unsigned block) {
    uint32_t quads[2][2] = {};
    AllFormats::visit(format, [&]<class F>(F) {
      if constexpr (!HasOwnKernels<F>) {
        with_rows<F>({}, panel, block, [&](int which, const auto& row) {
          for (int half = 0; half < 2; ++half) {
            quads[which][half] = F::quad(row, half, lane_index() % 4) + (128 - F::kZero) * kLowBits;
          }
        });
      }
    });
    return {quads[0][0], quads[0][1], quads[1][0], quads[1][1]};
  }

  __device__ __noinline__ static Scales<AnyIntegerFormat> scales_of(Format format, const std::byte* panel,
                                                                    unsigned block) {
    Scales<AnyIntegerFormat> scales{};
    AllFormats::visit(format, [&]<class F>(F) {
      if constexpr (!HasOwnKernels<F>) {
        with_rows<F>({}, panel, block,
                     [&](int which, const auto& row) { read_scales<F>(row, which, F::kStep, scales); });
      }
    });
    return scales;
  }
};

// Q4_K in registers, for GEMM. That has too few warps to hide loads that start only when a block is decoded. Two blocks
// share their words, and two chunks their scales.
class HeldQ4KChunk {
 public:
  __device__ __forceinline__ void load_block(const ChunkPlace& at, int i) {
    if (i % 2 == 0 || !at.has_block(i)) return;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      words_[i / 2][half] = load_word(at, kScaleWords + at.index % 2 * 16 + i / 2 * 8 + half * 4 + lane_index() % 4);
  }

  __device__ __forceinline__ void load_scales(const ChunkPlace& at) {
    if (!at.has_block(0)) return;
#pragma unroll
    for (int word = 0; word < kScaleWords; ++word) scale_words_[word] = load_word(at, word);
  }

  __device__ __forceinline__ Codes<Q4KFormat> codes(const ChunkPlace& /*at*/, int i) const {
    const auto widen = [&](uint32_t word) { return widen_integers<Q4KFormat::kZero>(word >> i % 2 * 4 & kLowNibbles); };
    const uint2(&halves)[2] = words_[i / 2];
    return {{{join(widen(halves[0].x), widen(halves[1].x))}, {join(widen(halves[0].y), widen(halves[1].y))}}};
  }

  __device__ __forceinline__ Scales<Q4KFormat> scales(const ChunkPlace& at, int i) const {
    Scales<Q4KFormat> scales;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const HeldRow held{{}, scale_words_, row, at.block(i) % Q4KFormat::kSpanBlocks};
      read_scales<Q4KFormat>(held, row, Q4KFormat::kStep, scales);
    }
    return scales;
  }

 private:
  static constexpr int kScaleWords = 4;

  struct HeldRow : ScalarLanes {
    const uint2 (&words)[kScaleWords];
    int row;
    unsigned block;

    __device__ __forceinline__ Word operator[](unsigned word) const { return row == 0 ? words[word].x : words[word].y; }
  };

  // Of this lane's two rows, in the chunk's span.
  __device__ __forceinline__ static uint2 load_word(const ChunkPlace& at, int word) {
    const int line = at.index / 2 * Q4KFormat::kSpanWords + word;
    return __ldg(reinterpret_cast<const uint2*>(at.panel + line * kLineBytes + 4 * first_row()));
  }

  uint2 words_[kChunkBlocks / 2][2] = {};
  uint2 scale_words_[kScaleWords] = {};
};

template <class AnyChunk>
__device__ __forceinline__ void load(AnyChunk& chunk, const ChunkPlace& at) {
  chunk.load_scales(at);
#pragma unroll
  for (int i = 0; i < kChunkBlocks; ++i) chunk.load_block(at, i);
}

}  // namespace tandem::cuda
