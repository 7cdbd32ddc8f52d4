#include <gtest/gtest.h>
#include <xmmintrin.h>

#include <cmath>

#include "backend/cpu/cpu_backend.h"
#include "formats/pack.h"
#include "support/workers.h"

namespace tandem::test {
namespace {

// Multiplies weights that all have one code. The processor flags each use of a subnormal operand.
bool meets_subnormals(const cpu::Kernels& kernels, Format format, int code, int tokens) {
  constexpr int kColumns = 128;
  ThreadPool pool(few_workers(1));
  const std::vector codes(kColumns, static_cast<std::byte>(code));
  const std::vector unit_leads(kColumns / kBlockColumns, std::byte{127});
  const float unit = 1;
  Matrix shape = Matrix::shaped(format, 1, kColumns, choose_scale_shift(INT32_MAX, 0, kColumns));
  std::vector<std::byte> packed(shape.bytes());
  pack({format, 1, kColumns, codes.data(), unit_leads.data(), false, {&unit}}, 0, shape, packed.data());
  shape.data = packed.data();
  std::vector<float> x(static_cast<size_t>(tokens) * kColumns, 1);
  std::vector<float> out(tokens);
  const auto backend = make_cpu_backend(pool, kernels);
  _MM_SET_EXCEPTION_STATE(0);
  backend->linear(shape, Rows{x.data(), tokens, kColumns, kColumns}, {out.data(), tokens, 1, 1});
  const bool met = (_MM_GET_EXCEPTION_STATE() & _MM_EXCEPT_DENORM) != 0;
  const int exponent = code / 8 % 16;
  const double magnitude = exponent == 0 ? std::ldexp(code % 8, -9) : std::ldexp(8 + code % 8, exponent - 10);
  EXPECT_EQ(out.back(), kColumns * (code < 128 ? magnitude : -magnitude)) << name_of(format) << " code " << code;
  return met;
}

TEST(Avx2OnIntel, DecodesEveryFp8CodeWithNoSubnormalFloat) {
  if (!__builtin_cpu_supports("avx2")) GTEST_SKIP() << "needs AVX2";
  for (const Format format : {Format::kFp8, Format::kFp8Rows, Format::kMxfp8}) {
    for (int code = 0; code < 0xff; ++code) {
      if (code == 0x7f) continue;
      for (const int tokens : {1, 9}) EXPECT_FALSE(meets_subnormals(cpu::kAvx2IntelKernels, format, code, tokens));
    }
  }
  EXPECT_TRUE(meets_subnormals(cpu::kAvx2Kernels, Format::kFp8, 3, 1));
}

}  // namespace
}  // namespace tandem::test
