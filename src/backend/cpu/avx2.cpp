#include "backend/cpu/simd_gemm.h"

namespace tandem::cpu {
namespace {

// The vector types and the few primitives that the simd_*.h templates need, for 256-bit vectors.
struct Avx2 {
  static constexpr int kLanes = 8;
  static constexpr int kGridStrips = 2;  // that advance together: their sums for six tokens fit in the registers
  using Floats = float __attribute__((vector_size(32)));
  using Ints = int32_t __attribute__((vector_size(32)));
  using Words = uint32_t __attribute__((vector_size(32)));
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

  // Each lane's four codes, too small by the product of the two gains, which inputs and sums make up for. Here the bits
  // are just moved into place, which is twice as fast as going through FP16. E4M3's subnormals stay subnormal.
  static constexpr float kE4m3InputGain = 0x1p80F;
  static constexpr float kE4m3SumGain = 0x1p40F;
  TANDEM_INLINE static void widen_e4m3(Words words, Floats (&codes)[4]) {
    constexpr auto kSignAndMagnitude = static_cast<int32_t>(0x87f00000);
    const auto even = reinterpret_cast<Ints>((reinterpret_cast<Shorts>(words) << 8) >> 4);
    const auto odd = reinterpret_cast<Ints>(reinterpret_cast<Shorts>(words) >> 4);
    codes[0] = reinterpret_cast<Floats>((even << 16) & kSignAndMagnitude);
    codes[1] = reinterpret_cast<Floats>((odd << 16) & kSignAndMagnitude);
    codes[2] = reinterpret_cast<Floats>(even & kSignAndMagnitude);
    codes[3] = reinterpret_cast<Floats>(odd & kSignAndMagnitude);
  }

  // Of each lane's low 16 bits.
  TANDEM_INLINE static Floats widen_f16(Words words) {
    const __m256i low = raw(words & 0xffff);
    return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
  }

  TANDEM_INLINE static Words look_up(__m128i table, Words indices) {
    return reinterpret_cast<Words>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), raw(indices)));
  }

  TANDEM_INLINE static Words gather(const void* table, Words indices) {
    return reinterpret_cast<Words>(_mm256_i32gather_epi32(static_cast<const int*>(table), raw(indices), 4));
  }

  TANDEM_INLINE static Words spread_bits(Words bits) { return spread_by_multiplying(bits); }

  // Sums of (weight - Zero) * x over each lane's bytes. Small sums are kept as two 16-bit halves, which may wrap on the
  // way and start from what cancels Zero. Other products could saturate, so the weights hand their signs to x.
  TANDEM_INLINE static int32_t start_of_sums(uint32_t front, uint32_t back, bool small_sums) {
    return small_sums ? static_cast<int32_t>((front & 0xffff) | back << 16) : 0;
  }
  template <bool SmallSums, int Zero>
  TANDEM_INLINE static Ints add_products(Ints sums, Words weights, Ints x) {
    if (SmallSums)
      return reinterpret_cast<Ints>(_mm256_add_epi16(raw(sums), _mm256_maddubs_epi16(raw(weights), raw(x))));
    const __m256i centred = _mm256_sub_epi8(raw(weights), _mm256_set1_epi8(static_cast<char>(Zero)));
    return sums + add_halves(_mm256_maddubs_epi16(_mm256_abs_epi8(centred), _mm256_sign_epi8(raw(x), centred)));
  }
  template <bool SmallSums>
  TANDEM_INLINE static Floats finish_sums(Ints sums) {
    return _mm256_cvtepi32_ps(raw(SmallSums ? add_halves(raw(sums)) : sums));
  }
  TANDEM_INLINE static Ints add_halves(__m256i halves) {
    return reinterpret_cast<Ints>(_mm256_madd_epi16(halves, _mm256_set1_epi16(1)));
  }
};

// A subnormal float stalls Intel's cores. So first every exponent is raised by three, and a table gives E4M3's
// subnormals the exponents that this frees. AMD's do not stall, and would lose a third of their speed.
struct Avx2WithoutSubnormals : Avx2 {
  static constexpr float kE4m3SumGain = 0x1p37F;
  TANDEM_INLINE static void widen_e4m3(Words words, Floats (&codes)[4]) {
    using Bytes = uint8_t __attribute__((vector_size(32)));
    // Magnitudes 0 to 7 index the table's second half, and larger ones look up zero.
    const Bytes indices = (reinterpret_cast<Bytes>(words) & 0x7f) + 0x78;
    const __m128i corrections = _mm_setr_epi8(0, 0, 0, 0, 0, 0, 0, 0, -24, -17, -10, -7, -4, -3, -2, -1);
    const Bytes raised =
        indices + (24 - 0x78 + 256) + reinterpret_cast<Bytes>(look_up(corrections, reinterpret_cast<Words>(indices)));
    const auto as_bf16 = [&](int16_t factors, Words signs) {
      return reinterpret_cast<Words>(_mm256_maddubs_epi16(raw(raised), _mm256_set1_epi16(factors))) |
             (signs & 0x80008000);
    };
    const Words even = as_bf16(16, words << 8);
    const Words odd = as_bf16(16 << 8, words);
    codes[0] = reinterpret_cast<Floats>(even << 16);
    codes[1] = reinterpret_cast<Floats>(odd << 16);
    codes[2] = reinterpret_cast<Floats>(even & 0xffff0000);
    codes[3] = reinterpret_cast<Floats>(odd & 0xffff0000);
  }
};

}  // namespace

constexpr Kernels kAvx2Kernels = SimdProducts<Avx2>::table("avx2");
constexpr Kernels kAvx2IntelKernels = [] {
  Kernels kernels = kAvx2Kernels;
  kernels.formats = AllFormats::table([]<class F>(F format) {
    using Isa = std::conditional_t<std::derived_from<F, E4m3Codes>, Avx2WithoutSubnormals, Avx2>;
    return SimdProducts<Isa>::kernels_of(format);
  });
  return kernels;
}();

}  // namespace tandem::cpu
