#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/fixture.h"

namespace tandem::test {
namespace {

constexpr std::array kFormats{Format::kBf16, Format::kFp8, Format::kMxfp4};

class Products : public BackendTest {
 protected:
  // 8-bit rounding in steps of peak / 127 has an RMS of peak / 440, and the peak of 32 values is at most 5.7 times
  // their RMS. Twice that allows for small samples. Otherwise only FP32 sums round: the inputs are exact in BF16.
  static double tolerance(Format format) {
    return format == Format::kMxfp4 && rounds_fp4_inputs_to_int8() ? 2 * 5.7 / 440 : 1e-5;
  }

  double linear_error(Format format, int rows, int columns, int tokens, int groups) {
    const TestMatrix matrix = TestMatrix::random(format, rows, columns, random);
    Floats x = normal_bf16(static_cast<size_t>(tokens) * groups * columns);
    for (size_t i = 5; i < x.size(); i += 401) x[i] *= 128;
    std::vector<double> expected;
    for (int part = 0; part < tokens * groups; ++part) {
      const auto sums =
          matrix.times(&x[static_cast<size_t>(part) * columns], part % groups * rows / groups, rows / groups);
      expected.insert(expected.end(), sums.begin(), sums.end());
    }
    const Matrix weights = upload_matrix(matrix);
    const Rows input = upload_rows(x, groups * columns);
    const Rows out = poisoned_rows(tokens, rows);
    backend->run([&] { backend->linear(weights, input, out); });
    return relative_error(download_rows(out), expected);
  }
};

TEST_P(Products, MatchTheFormulaAtRaggedShapesWithOutliers) {
  for (const Format format : kFormats) {
    for (const int tokens : {1, 2, 3, 4, 5, 7, 8, 9, 24, 25, 64, 97}) {
      for (const auto& [rows, columns] : {std::pair{3, 32}, {147, 160}, {272, 384}, {32, 4192}}) {
        EXPECT_LT(linear_error(format, rows, columns, tokens, 1), tolerance(format))
            << name_of(format) << " " << rows << " x " << columns << ", " << tokens << " tokens";
      }
    }
  }
}

TEST_P(Products, GroupsOfRowsReadTheirOwnInputs) {
  for (const Format format : kFormats) {
    for (const int tokens : {1, 70}) EXPECT_LT(linear_error(format, 3 * 160, 256, tokens, 3), tolerance(format));
  }
}

// One input at a time shows each weight alone, subnormal codes included.
TEST_P(Products, EveryWeightIsDecodedExactly) {
  for (const Format format : kFormats) {
    constexpr int kSize = 160;
    const TestMatrix matrix = TestMatrix::random(format, kSize, kSize, random);
    Floats identity(size_t{kSize} * kSize);
    for (size_t i = 0; i < kSize; ++i) identity[i * kSize + i] = 1;
    const Matrix weights = upload_matrix(matrix);
    const Rows input = upload_rows(identity, kSize);
    const Rows out = poisoned_rows(kSize, kSize);
    backend->run([&] { backend->linear(weights, input, out); });
    const Floats actual = download_rows(out);
    for (size_t i = 0; i < actual.size(); ++i) {
      const double expected = matrix.values[i % kSize * kSize + i / kSize];
      ASSERT_NEAR(actual[i], expected, 3e-7 * std::abs(expected)) << name_of(format) << " weight " << i;
    }
  }
}

// The sums of the 8-bit kernels are at their largest here.
TEST_P(Products, ExtremeCodesDoNotOverflow) {
  for (const auto& [codes, sign] : {std::pair{0x77, 1.0F}, {0x77, -1.0F}, {0xff, 1.0F}, {0xff, -1.0F}}) {
    const TestMatrix matrix{Format::kMxfp4, 16, 32, std::vector(256, static_cast<std::byte>(codes)),
                            std::vector(16, std::byte{127})};
    const Matrix weights = upload_matrix(matrix);
    const Rows input = upload_rows(Floats(32, sign), 32);
    const Rows out = poisoned_rows(1, 16);
    backend->run([&] { backend->linear(weights, input, out); });
    EXPECT_LT(relative_error(download_rows(out), std::vector(16, (codes == 0x77 ? 192.0 : -192.0) * sign)), 1e-6);
  }
}

class Experts : public BackendTest {
 protected:
  static constexpr int kExperts = 7;
  static constexpr int kAbsent = 3;
  static constexpr int kPicks = 3;
  static constexpr int kHidden = 160;
  static constexpr int kWidth = 288;
  static constexpr double kLimit = 1.5;

  // The worst error of any token.
  double error(std::array<Format, 3> formats, int tokens, const std::vector<int>& cuts) {
    const int slice_count = static_cast<int>(cuts.size()) - 1;
    std::vector<std::array<TestMatrix, 3>> experts;
    std::vector<ExpertSlice> slices;
    for (int expert = 0; expert < kExperts; ++expert) {
      const auto& [gate, up, down] =
          experts.emplace_back(std::array{TestMatrix::random(formats[0], kWidth, kHidden, random),
                                          TestMatrix::random(formats[1], kWidth, kHidden, random),
                                          TestMatrix::random(formats[2], kHidden, kWidth, random)});
      for (int i = 0; i < slice_count; ++i) {
        const int width = cuts[i + 1] - cuts[i];
        slices.push_back(expert == kAbsent ? ExpertSlice{}
                                           : ExpertSlice{upload_matrix(gate, cuts[i], width, 0, kHidden),
                                                         upload_matrix(up, cuts[i], width, 0, kHidden),
                                                         upload_matrix(down, 0, kHidden, cuts[i], width)});
      }
    }
    const Floats x = normal_bf16(static_cast<size_t>(tokens) * kHidden);
    const Floats start = normal(x.size(), 0.1F);
    std::vector<double> expected(start.begin(), start.end());
    std::vector<Pick> picks;
    for (size_t i = 0; i < x.size() / kHidden * kPicks; ++i) {
      // Expert 0 is hot, and a token may pick an expert twice.
      const Pick& pick = picks.emplace_back(
          Pick{i % kPicks == 0 ? 0 : static_cast<int>(random() % kExperts), 0.5F + static_cast<float>(i % 5) / 4});
      if (pick.expert == kAbsent) continue;
      const auto& [gate, up, down] = experts[pick.expert];
      const auto gates = gate.times(&x[i / kPicks * kHidden], 0, kWidth);
      const auto ups = up.times(&x[i / kPicks * kHidden], 0, kWidth);
      Floats activations(kWidth);
      for (int j = 0; j < kWidth; ++j) {
        const double g = std::min(gates[j], kLimit);
        activations[j] = static_cast<float>(g / (1 + std::exp(-g)) * std::clamp(ups[j], -kLimit, kLimit));
      }
      const auto output = down.times(activations.data(), 0, kHidden);
      for (int j = 0; j < kHidden; ++j) expected[i / kPicks * kHidden + j] += pick.weight * output[j];
    }

    const ExpertTable table{upload(slices), slices.data(), kExperts, slice_count, kPicks, kLimit};
    const Rows input = upload_rows(x, kHidden);
    const Rows out = upload_rows(start, kHidden);
    const Pick* uploaded = upload(picks);
    backend->run([&] { backend->add_experts(table, input, uploaded, out); });
    return worst_row_error(download_rows(out), expected, kHidden);
  }

  // Two 8-bit roundings of about 0.6%, or one to BF16 of about 0.2%.
  static double tolerance(bool any_fp4) {
    if (any_fp4 && rounds_fp4_inputs_to_int8()) return 0.025;
    return on_gpu() || GetParam() == "amx" ? 0.004 : 1e-5;
  }
};

TEST_P(Experts, MatchTheFormulaWholeAndInTwoSlices) {
  for (const Format format : kFormats) {
    for (const int tokens : {1, 9, 40}) {
      for (const auto& cuts : {std::vector{0, kWidth}, {0, 128, kWidth}}) {
        EXPECT_LT(error({format, format, format}, tokens, cuts), tolerance(format == Format::kMxfp4))
            << name_of(format) << ", " << tokens << " tokens, " << cuts.size() - 1 << " slices";
      }
    }
  }
}

TEST_P(Experts, EachProjectionHasItsOwnFormat) {
  for (const int tokens : {2, 40}) {
    EXPECT_LT(error({Format::kMxfp4, Format::kFp8, Format::kBf16}, tokens, {0, 128, kWidth}), tolerance(true));
  }
}

TEST_P(Experts, OneExpertTakesMoreTokensThanAWave) {
  EXPECT_LT(error({Format::kFp8, Format::kFp8, Format::kFp8}, 500, {0, kWidth}), tolerance(false));
}

TANDEM_ON_EVERY_BACKEND(Products);
TANDEM_ON_EVERY_BACKEND(Experts);

}  // namespace
}  // namespace tandem::test
