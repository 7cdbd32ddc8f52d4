#pragma once

#include "backend/cpu/avx512_intrinsics.h"
#include "backend/cpu/kernels.h"

namespace tandem::cpu {

// The two products of a QueryBlock with queries and weights rounded to BF16, as on the GPU. Between its begin() and
// end(), Products::multiply_32<Adds>(left, stride, right, inputs, out, rows) sets 32 lines of `out` to `left` [32,
// inputs] times `right`, or adds that. A line of `left` is `stride` long.
template <class Products>
struct Bf16Attention {
  static constexpr int kRows = QueryBlock::kRows;
  static constexpr int kKeys = QueryBlock::kKeys;
  static constexpr int kSide = 32;  // BF16 values in a vector

  // Interleaves the 16-bit words of the first halves of two vectors, or of their second halves.
  template <int Half>
  TANDEM_INLINE static __m512i zip(__m512i a, __m512i b) {
    using Words = uint16_t __attribute__((vector_size(64)));
    constexpr Words kFirstHalves{0, 32, 1, 33, 2,  34, 3,  35, 4,  36, 5,  37, 6,  38, 7,  39,
                                 8, 40, 9, 41, 10, 42, 11, 43, 12, 44, 13, 45, 14, 46, 15, 47};
    return _mm512_permutex2var_epi16(a, reinterpret_cast<__m512i>(kFirstHalves + uint16_t{Half * 16}), b);
  }

  // The right-hand side of a product: BF16, with two neighbouring lines to a word.
  static void pair_lines(const float (*lines)[kRows], int count, uint32_t (*pairs)[kRows]) {
    for (int line = 0; line < count; line += 2) {
      for (int row = 0; row < kRows; row += kSide) {
        const auto rounded = [&](const float* values) {
          return reinterpret_cast<__m512i>(_mm512_cvtne2ps_pbh(_mm512_load_ps(values + 16), _mm512_load_ps(values)));
        };
        const __m512i even = rounded(lines[line] + row);
        const __m512i odd = rounded(lines[line + 1] + row);
        _mm512_store_si512(pairs[line / 2] + row, zip<0>(even, odd));
        _mm512_store_si512(pairs[line / 2] + row + 16, zip<1>(even, odd));
      }
    }
  }

  static void score(QueryBlock& block, const Bf16* const* keys) {
    const int dim = block.key_dim;
    if (dim % kSide != 0) return kAvx512Kernels.query_block.score(block, keys);
    if (block.first_key == 0) pair_lines(block.queries, dim, block.query_pairs);
    alignas(64) Bf16 gathered[kKeys * QueryBlock::kMaxKeyDim];
    for (int key = 0; key < kKeys; ++key) {
      for (int i = 0; i < dim; i += kSide)
        _mm512_store_si512(gathered + key * dim + i, _mm512_loadu_si512(keys[key] + i));
    }
    Products::begin();
    for (int key = 0; key < kKeys; key += kSide)
      Products::template multiply_32<false>(gathered + key * dim, dim, block.query_pairs, dim, block.scores + key,
                                            block.rows);
    Products::end();
  }

  // Five rounds of interleaving line i with line i + 16 transpose 32 by 32 words.
  TANDEM_INLINE static void transpose_32(const Bf16* const* rows, int column, Bf16* out) {
    __m512i lines[2][kSide];
#pragma GCC unroll 32
    for (int i = 0; i < kSide; ++i) lines[0][i] = _mm512_loadu_si512(rows[i] + column);
#pragma GCC unroll 5
    for (int round = 0; round < 5; ++round) {
      const __m512i* from = lines[round % 2];
#pragma GCC unroll 16
      for (int i = 0; i < kSide / 2; ++i) {
        lines[1 - round % 2][2 * i] = zip<0>(from[i], from[i + kSide / 2]);
        lines[1 - round % 2][2 * i + 1] = zip<1>(from[i], from[i + kSide / 2]);
      }
    }
#pragma GCC unroll 32
    for (int i = 0; i < kSide; ++i) _mm512_store_si512(out + i * kKeys, lines[1][i]);
  }

  static void mix(QueryBlock& block, const Bf16* const* values) {
    if (block.value_dim % kSide != 0) return kAvx512Kernels.query_block.mix(block, values);
    alignas(64) uint32_t weights[kKeys / 2][kRows];
    pair_lines(block.scores, kKeys, weights);
    Products::begin();
    for (int first = 0; first < block.value_dim; first += kSide) {
      alignas(64) Bf16 transposed[kSide * kKeys];
      for (int key = 0; key < kKeys; key += kSide) transpose_32(values + key, first, transposed + key);
      Products::template multiply_32<true>(transposed, kKeys, weights, kKeys, block.sums + first, block.rows);
    }
    Products::end();
  }
};

}  // namespace tandem::cpu
