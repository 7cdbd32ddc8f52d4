#include "backend/cpu/avx512_intrinsics.h"
#include "backend/cpu/simd_gemm.h"

namespace tandem::cpu {
namespace {

// The members mean what they do in avx2.cpp.
struct Avx512 {
  static constexpr int kLanes = 16;
  static constexpr int kGridStrips = 4;
  using Floats = float __attribute__((vector_size(64)));
  using Ints = int32_t __attribute__((vector_size(64)));
  using Words = uint32_t __attribute__((vector_size(64)));
  using Shorts = int16_t __attribute__((vector_size(64)));

  template <class Vector>
  TANDEM_INLINE static __m512i raw(Vector vector) {
    return reinterpret_cast<__m512i>(vector);
  }

  TANDEM_INLINE static float sum(Floats x) { return _mm512_reduce_add_ps(x); }

  TANDEM_INLINE static Floats widen(const Bf16* values) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_as<__m256i>(values)), 16));
  }

  // Through FP16, which keeps up with RAM at this width and leaves no subnormals.
  static constexpr float kE4m3InputGain = 1;
  static constexpr float kE4m3SumGain = 256;
  TANDEM_INLINE static void widen_e4m3(Words words, Floats (&codes)[4]) {
    constexpr auto kSignAndMagnitude = static_cast<int16_t>(0xbf80);
    const Shorts low_halves_first{0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30,
                                  1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
    const auto pairs = reinterpret_cast<Shorts>(_mm512_permutexvar_epi16(raw(low_halves_first), raw(words)));
    // 128 times each low byte, with its sign.
    const auto low = reinterpret_cast<Shorts>(_mm512_maddubs_epi16(_mm512_set1_epi16(128), raw(pairs)));
    Shorts halves[2] = {low & kSignAndMagnitude, (pairs >> 1) & kSignAndMagnitude};
    asm("" : "+m"(halves));  // loads split them, which spares the port that converts
    const auto* quarters = reinterpret_cast<const __m256i*>(halves);
#pragma GCC unroll 2
    for (int i = 0; i < 2; ++i) {
      codes[i] = _mm512_cvtph_ps(quarters[2 * i]);
      codes[i + 2] = _mm512_cvtph_ps(quarters[2 * i + 1]);
    }
  }

  TANDEM_INLINE static Floats widen_f16(Words words) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(raw(words))); }

  TANDEM_INLINE static Words look_up(__m128i table, Words indices) {
    return reinterpret_cast<Words>(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(table), raw(indices)));
  }

  TANDEM_INLINE static Words gather(const void* table, Words indices) {
    return reinterpret_cast<Words>(_mm512_i32gather_epi32(raw(indices), table, 4));
  }

  TANDEM_INLINE static Words spread_bits(Words bits) {
    const Words table = spread_by_multiplying(Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15});
    return reinterpret_cast<Words>(_mm512_permutexvar_epi32(raw(bits), raw(table)));
  }

  TANDEM_INLINE static int32_t start_of_sums(int32_t front, int32_t back, bool /*small_sums*/) { return front + back; }
  template <bool SmallSums, int Zero>
  TANDEM_INLINE static Ints add_products(Ints sums, Words weights, Ints x) {
    return reinterpret_cast<Ints>(_mm512_dpbusd_epi32(raw(sums), raw(weights), raw(x)));
  }
  template <bool SmallSums>
  TANDEM_INLINE static Floats finish_sums(Ints sums) {
    return _mm512_cvtepi32_ps(raw(sums));
  }
};

}  // namespace

constexpr Kernels kAvx512Kernels = SimdProducts<Avx512>::table("avx512");

}  // namespace tandem::cpu
