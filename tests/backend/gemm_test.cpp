#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/fixture.h"

namespace tandem::test {
namespace {

// The others share their loops with these, and get fewer shapes.
bool is_tuned(Format format) {
  return format <= Format::kInt8Rows || format == Format::kQ80 || format == Format::kQ4K || format == Format::kQ6K;
}

class Products : public BackendTest {
 protected:
  // Only the FP32 sums round.
  static constexpr double kTolerance = 1e-5;

  // Exact both in BF16, and in 8 bits under a scale for each block. Some blocks are a hundred times the rest.
  Floats exact_inputs(size_t count, size_t width) {
    Floats x(count * width);
    for (size_t i = 0; i < x.size(); ++i) {
      const size_t block = i / width + i % width / kBlockColumns;
      const int code = i % 16 == block % 16 ? 127 : static_cast<int>(random() % 128);
      x[i] = std::ldexp(random() % 2 == 0 ? code : -code, block % 13 == 5 ? 0 : -7);
    }
    return x;
  }

  double linear_error(const TestMatrix& matrix, int tokens, int groups) {
    const int rows = matrix.rows;
    const int columns = matrix.columns;
    const Floats x = exact_inputs(static_cast<size_t>(tokens) * groups, columns);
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

TEST_P(Products, MatchTheFormulaAtRaggedShapes) {
  for (const Format format : all_formats()) {
    for (const auto& [rows, columns] : {std::pair{3, 16}, {147, 144}, {144, 384}, {16, 4192}}) {
      const TestMatrix matrix = TestMatrix::random(format, rows, width_for(format, columns), random);
      for (const int tokens :
           is_tuned(format) ? std::vector{1, 2, 3, 4, 5, 8, 9, 25, 70, 129} : std::vector{1, 6, 25, 129}) {
        EXPECT_LT(linear_error(matrix, tokens, 1), kTolerance)
            << name_of(format) << " " << rows << " x " << matrix.columns << ", " << tokens << " tokens";
      }
    }
  }
}

// Large enough that no GPU cuts it into smaller tiles.
TEST_P(Products, WholeTilesMatchTheFormula) {
  for (const Format format : {Format::kFp8, Format::kMxfp4, Format::kQ4K}) {
    const TestMatrix matrix = TestMatrix::random(format, 11'000, width_for(format, 144), random);
    EXPECT_LT(linear_error(matrix, 400, 1), kTolerance) << name_of(format);
  }
}

// Whole chunks of these formats take the GPU's staged kernel, which has a loop for each size of the last tile.
TEST_P(Products, WholeChunksMatchTheFormulaInEveryLastTile) {
  if (!on_gpu()) GTEST_SKIP() << "only a GPU has that kernel";
  for (const Format format : {Format::kFp8, Format::kMxfp8, Format::kMxfp4, Format::kNvfp4}) {
    const TestMatrix matrix = TestMatrix::random(format, 14'010, 256, random);
    for (const int tokens : {129, 190, 224, 225, 255})
      EXPECT_LT(linear_error(matrix, tokens, 1), kTolerance) << name_of(format) << ", " << tokens << " tokens";
  }
}

// That kernel takes an FP8 scale apart into a power of two and a rest.
TEST_P(Products, Fp8ScalesMayBeZeroHugeOrNegative) {
  constexpr int kColumns = 384;
  TestMatrix matrix = TestMatrix::random(Format::kFp8, on_gpu() ? 14'080 : 1280, kColumns, random);
  constexpr float kFactors[] = {0, 1, 3e7F, -1, 1e-30F, 0, 0.37F};
  const auto factor_of = [&](size_t scale) { return kFactors[scale % std::size(kFactors)]; };
  for (size_t i = 0; i < matrix.scales.size(); ++i) matrix.scales[i] *= factor_of(i);
  for (size_t i = 0; i < matrix.values.size(); ++i)
    matrix.values[i] *= factor_of(i / kColumns / kFp8ScaleSpan * 3 + i % kColumns / kFp8ScaleSpan);
  const Floats x = exact_inputs(130, kColumns);
  const Matrix weights = upload_matrix(matrix);
  const Rows input = upload_rows(x, kColumns);
  const Rows out = poisoned_rows(130, matrix.rows);
  backend->run([&] { backend->linear(weights, input, out); });
  const Floats actual = download_rows(out);
  for (int first = 0; first < matrix.rows; first += kFp8ScaleSpan) {
    const Floats block(&actual[first], &actual[first + kFp8ScaleSpan]);
    EXPECT_LT(relative_error(block, matrix.times(x.data(), first, kFp8ScaleSpan)), kTolerance) << "row " << first;
  }
}

TEST_P(Products, ProloguesMatchTheirFormulas) {
  constexpr int kRows = 48;
  constexpr float kConstant = 0.5F;
  // The widest is too much for a GPU to round within the product.
  for (const auto& [columns, tokens] : {std::pair{144, 1}, {4112, 2}, {20'000, 2}, {2064, 7}, {2064, 130}}) {
    const TestMatrix matrix = TestMatrix::random(Format::kF32, kRows, columns, random);
    const Matrix weights = upload_matrix(matrix);
    const Floats both = normal(size_t{2} * tokens * columns, 2);
    const Floats norm = normal(columns);
    const Rows rows = upload_rows(both, 2 * columns);
    const Rows x = rows.columns(columns, columns);
    for (const LinearInput& input : {LinearInput::normalized(x, upload(norm), kConstant),
                                     LinearInput::swiglu(rows, kConstant), LinearInput::gated(x, rows)}) {
      std::vector<double> expected;
      for (size_t first = 0; first < both.size(); first += size_t{2} * columns) {
        const float* gates = &both[first];
        Floats values(gates + columns, gates + ptrdiff_t{2} * columns);
        const double mean = std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / columns;
        for (int i = 0; i < columns; ++i) {
          const float gate = std::min(gates[i], kConstant);
          values[i] = input.prologue == Prologue::kRmsNorm
                          ? values[i] * norm[i] / std::sqrt(static_cast<float>(mean) + kConstant)
                      : input.prologue == Prologue::kSwiglu
                          ? gate / (1 + std::exp(-gate)) * std::clamp(values[i], -kConstant, kConstant)
                          : values[i] / (1 + std::exp(-gates[i]));
        }
        std::ranges::copy(matrix.times(values.data(), 0, kRows), std::back_inserter(expected));
      }
      const Rows out = poisoned_rows(tokens, kRows);
      backend->run([&] { backend->linear(weights, input, out); });
      // A rounding to BF16 is about 0.2%.
      EXPECT_LT(worst_row_error(download_rows(out), expected, kRows), multiplies_in_bf16() ? 0.004 : 1e-5)
          << "prologue " << static_cast<int>(input.prologue) << ", " << columns << " columns, " << tokens << " tokens";
    }
    EXPECT_EQ(download_rows(rows), both);
  }
}

TEST_P(Products, GroupsOfRowsReadTheirOwnInputs) {
  for (const Format format : all_formats()) {
    const TestMatrix matrix = TestMatrix::random(format, 3 * 80, 256, random);
    for (const int tokens : {1, 40, 130}) EXPECT_LT(linear_error(matrix, tokens, 3), kTolerance) << name_of(format);
  }
}

// One input at a time shows each weight alone, subnormal codes included.
TEST_P(Products, EveryWeightIsDecodedExactly) {
  constexpr int kRows = 144;
  for (const Format format : all_formats()) {
    const int columns = width_for(format, 272);
    const TestMatrix matrix = TestMatrix::random(format, kRows, columns, random);
    Floats identity(static_cast<size_t>(columns) * columns);
    for (int i = 0; i < columns; ++i) identity[i * columns + i] = 1;
    const Matrix weights = upload_matrix(matrix);
    const Rows input = upload_rows(identity, columns);
    const Rows out = poisoned_rows(columns, kRows);
    backend->run([&] { backend->linear(weights, input, out); });
    const Floats actual = download_rows(out);
    // An offset may all but cancel a code, and then the rounding of both is left.
    const double slack = format > Format::kQ40 ? 3e-7 * std::ranges::max(matrix.values) : 0;
    for (size_t i = 0; i < actual.size(); ++i) {
      const double expected = matrix.values[i % kRows * columns + i / kRows];
      ASSERT_NEAR(actual[i], expected, 3e-7 * std::abs(expected) + slack) << name_of(format) << " weight " << i;
    }
  }
}

// The sums of the 8-bit kernels are at their largest here.
TEST_P(Products, ExtremeCodesDoNotOverflow) {
  constexpr int kColumns = 256;
  Floats x(kColumns, 1);
  x.resize(size_t{2} * kColumns, -1);
  for (const Format format : all_formats()) {
    if (!has_integer_codes(format)) continue;
    for (const uint8_t codes : {0x00, 0x77, 0x7f, 0x80, 0xff}) {
      const TestMatrix matrix = TestMatrix::filled(format, 1, kColumns, codes);
      const Matrix weights = upload_matrix(matrix);
      const Rows input = upload_rows(x, kColumns);
      const Rows out = poisoned_rows(2, 1);
      backend->run([&] { backend->linear(weights, input, out); });
      const Floats sums = download_rows(out);
      const auto [low, high] = std::ranges::minmax(matrix.values);
      const double slack = 1e-6 * kColumns * std::max(-low, high);
      EXPECT_NEAR(sums[0], matrix.times(x.data(), 0, 1)[0], slack) << name_of(format) << " " << +codes;
      EXPECT_NEAR(sums[1], -sums[0], slack) << name_of(format) << " " << +codes;
    }
  }
}

class Experts : public BackendTest {
 protected:
  static constexpr int kExperts = 5;
  static constexpr int kAbsent = 3;
  static constexpr int kPicks = 3;
  static constexpr double kLimit = 1.5;

  int least_hidden = 144;
  int least_width = 272;

  // The worst error of any token.
  double error(std::array<Format, 3> formats, int tokens, int slice_count, bool mostly_absent = false) {
    const int hidden = width_for(formats[0], width_for(formats[1], least_hidden));
    // All slices but the last are alike.
    const int cut = cut_columns(formats[2]);
    const int width = width_for(formats[2], least_width) + (slice_count > 2 ? cut : 0);
    const std::array cuts{0, slice_count == 1 ? width : cut, slice_count == 2 ? width : 2 * cut, width};
    std::vector<std::array<TestMatrix, 3>> experts;
    std::vector<ExpertSlice> slices;
    for (int expert = 0; expert < kExperts; ++expert) {
      const auto& [gate, up, down] = experts.emplace_back(std::array{
          TestMatrix::random(formats[0], width, hidden, random), TestMatrix::random(formats[1], width, hidden, random),
          TestMatrix::random(formats[2], hidden, width, random)});
      for (int i = 0; i < slice_count; ++i) {
        const int part = cuts[i + 1] - cuts[i];
        slices.push_back(expert == kAbsent ? ExpertSlice{}
                                           : ExpertSlice{upload_matrix(gate, cuts[i], part, 0, hidden),
                                                         upload_matrix(up, cuts[i], part, 0, hidden),
                                                         upload_matrix(down, 0, hidden, cuts[i], part)});
      }
    }
    const Floats x = normal_bf16(static_cast<size_t>(tokens) * hidden);
    const Floats start = normal(x.size(), 0.1F);
    std::vector<double> expected(start.begin(), start.end());
    std::vector<Pick> picks;
    for (size_t i = 0; i < x.size() / hidden * kPicks; ++i) {
      // Expert 0 is hot, and a token may pick an expert twice.
      const int chosen = i % kPicks == 0 ? 0 : static_cast<int>(random() % kExperts);
      const Pick& pick =
          picks.emplace_back(Pick{mostly_absent && i % 7 > 0 ? kAbsent : chosen, 0.5F + static_cast<float>(i % 5) / 4});
      if (pick.expert == kAbsent) continue;
      const auto& [gate, up, down] = experts[pick.expert];
      const auto gates = gate.times(&x[i / kPicks * hidden], 0, width);
      const auto ups = up.times(&x[i / kPicks * hidden], 0, width);
      Floats activations(width);
      for (int j = 0; j < width; ++j) {
        const double g = std::min(gates[j], kLimit);
        activations[j] = static_cast<float>(g / (1 + std::exp(-g)) * std::clamp(ups[j], -kLimit, kLimit));
      }
      const auto output = down.times(activations.data(), 0, hidden);
      for (int j = 0; j < hidden; ++j) expected[i / kPicks * hidden + j] += pick.weight * output[j];
    }

    ExpertTable table{upload(slices), slices.data(), kExperts, slice_count, kPicks, kLimit};
    if (mostly_absent) table.most_picks = ceil_div(tokens * kPicks, 7);
    const Rows input = upload_rows(x, hidden);
    const Rows out = upload_rows(start, hidden);
    const Pick* uploaded = upload(picks);
    backend->run([&] { backend->add_experts(table, input, uploaded, out); });
    return worst_row_error(download_rows(out), expected, hidden);
  }

  // Two 8-bit roundings of about 0.6%, or one to BF16 of about 0.2%. Random K blocks have weights mostly of one sign,
  // so a token's outputs err together, and the worst token is further out.
  static double tolerance(Format format) {
    const bool one_sided = format == Format::kQ4K || format == Format::kQ5K;
    if (rounds_inputs_to_int8(format)) return one_sided ? 0.05 : 0.025;
    return multiplies_in_bf16() ? 0.004 : 1e-5;
  }
};

TEST_P(Experts, MatchTheFormulaWholeAndInSlices) {
  for (const Format format : all_formats()) {
    for (const auto& [tokens, slices] : {std::pair{1, 1}, {1, 3}, {4, 2}, {9, 3}, {40, 1}, {60, 2}}) {
      if (!is_tuned(format) && slices == 1) continue;
      EXPECT_LT(error({format, format, format}, tokens, slices), tolerance(format))
          << name_of(format) << ", " << tokens << " tokens, " << slices << " slices";
    }
  }
}

TEST_P(Experts, EachProjectionHasItsOwnFormat) {
  for (const int tokens : {2, 40}) {
    EXPECT_LT(error({Format::kMxfp4, Format::kFp8, Format::kBf16}, tokens, 2), tolerance(Format::kMxfp4));
    EXPECT_LT(error({Format::kIq2S, Format::kQ4K, Format::kQ50}, tokens, 2), tolerance(Format::kQ4K));
  }
}

TEST_P(Experts, OneExpertTakesMoreTokensThanAWave) {
  EXPECT_LT(error({Format::kFp8, Format::kFp8, Format::kFp8}, 500, 1), tolerance(Format::kFp8));
}

TEST_P(Experts, WholeChunksMatchTheFormulaInWideTiles) {
  least_hidden = 256;
  least_width = 384;
  for (const Format format : {Format::kFp8, Format::kMxfp8, Format::kMxfp4, Format::kNvfp4})
    EXPECT_LT(error({format, format, format}, 150, 2), tolerance(format)) << name_of(format);
}

// As for the few experts of one upload.
TEST_P(Experts, FewerPicksArePresentThanThereAreTokens) {
  EXPECT_LT(error({Format::kMxfp4, Format::kMxfp4, Format::kMxfp4}, 150, 2, true), tolerance(Format::kMxfp4));
}

TANDEM_ON_EVERY_BACKEND(Products);
TANDEM_ON_EVERY_BACKEND(Experts);

}  // namespace
}  // namespace tandem::test
