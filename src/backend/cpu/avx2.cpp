#include "backend/cpu/simd_products.h"

namespace tandem::cpu {
namespace {

struct Avx2 {
  static constexpr int kLanes = 8;
  using Floats = float __attribute__((vector_size(32)));
  using Ints = int32_t __attribute__((vector_size(32)));
  using Shorts = int16_t __attribute__((vector_size(32)));

  template <class Vector>
  TANDEM_INLINE static __m256i raw(Vector vector) {
    return reinterpret_cast<__m256i>(vector);
  }

  TANDEM_INLINE static float sum(Floats x) {
    __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
  }

  TANDEM_INLINE static Floats widen(const Bf16* values) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_as<__m128i>(values)), 16));
  }

  // The low 16 bits of every lane, then the high ones.
  TANDEM_INLINE static Shorts low_halves_first(Ints words) {
    const __m256i order =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    return reinterpret_cast<Shorts>(_mm256_permute4x64_epi64(_mm256_shuffle_epi8(raw(words), order), 0xd8));
  }

  TANDEM_INLINE static void widen_fp16(Shorts halves, Floats& first, Floats& second) {
    first = _mm256_cvtph_ps(_mm256_castsi256_si128(raw(halves)));
    second = _mm256_cvtph_ps(_mm256_extracti128_si256(raw(halves), 1));
  }

  TANDEM_INLINE static Ints look_up(__m128i table, Ints indices) {
    return reinterpret_cast<Ints>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), raw(indices)));
  }

  // A lane's sum of unsigned by signed bytes is kept as two 16-bit halves. They may wrap on the way, but a block's
  // true sums are at most 16 * 12 * 127.
  TANDEM_INLINE static int32_t start_of_sums(int32_t halves) { return halves; }
  TANDEM_INLINE static Ints add_products(Ints sums, Ints weights, Ints x) {
    return reinterpret_cast<Ints>(_mm256_add_epi16(raw(sums), _mm256_maddubs_epi16(raw(weights), raw(x))));
  }
  TANDEM_INLINE static Floats finish_sums(Ints sums) {
    return _mm256_cvtepi32_ps(_mm256_madd_epi16(raw(sums), _mm256_set1_epi16(1)));
  }
};

}  // namespace

constexpr Kernels kAvx2Kernels = SimdProducts<Avx2>::table("avx2");

}  // namespace tandem::cpu
