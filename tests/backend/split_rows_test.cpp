// The operations that see only one rank's part of a row or a table.

#include <cmath>

#include "backend/fixture.h"

namespace tandem::test {
namespace {

using SplitRows = BackendTest;

TEST_P(SplitRows, ANormInPartsIsTheWholeNorm) {
  constexpr int kRows = 3;
  constexpr int kWidth = 1280;
  constexpr int kCut = 1152;
  constexpr float kEpsilon = 0.25F;
  const Floats values = normal(size_t{kRows} * kWidth);
  const Floats weights = normal(kWidth);
  std::vector<double> expected(values.size());
  for (size_t row = 0; row < values.size(); row += kWidth) {
    double squares = 0;
    for (int i = 0; i < kWidth; ++i) squares += std::pow(values[row + i], 2);
    for (int i = 0; i < kWidth; ++i)
      expected[row + i] = values[row + i] * weights[i] / std::sqrt(squares / kWidth + kEpsilon);
  }
  const Rows x = upload_rows(values, kWidth);
  const Rows means = poisoned_rows(kRows, 2);
  const float* weight = upload(weights);
  backend->run([&] {
    backend->mean_squares(x.columns(0, kCut), kWidth, means.columns(0, 1));
    backend->mean_squares(x.columns(kCut, kWidth - kCut), kWidth, means.columns(1, 1));
  });
  Floats parts = download_rows(means);
  for (size_t i = 0; i < parts.size(); i += 2) parts[i + 1] += parts[i];
  const Rows totals = upload_rows(parts, 2).columns(1, 1);
  const Step step{upload(std::vector<StepToken>(kRows)), kRows};
  const HeadTransform norm{
      .head_dim = 80, .normalize = true, .norm_weight = weight, .epsilon = kEpsilon, .mean_squares = totals};
  backend->run([&] { backend->transform_heads(step, {{norm, x}}); });
  EXPECT_LT(worst_row_error(download_rows(x), expected, kWidth), 1e-5);
}

TEST_P(SplitRows, TokensOfOtherRanksAreEmbeddedAsZeros) {
  constexpr int kWidth = 32;
  const TestMatrix table = TestMatrix::random(Format::kBf16, 48, kWidth, random);
  const std::vector<StepToken> tokens{{15}, {16}, {31}, {32}};
  std::vector<double> expected(tokens.size() * kWidth);
  for (int column = 0; column < kWidth; ++column) {
    Floats unit(kWidth);
    unit[column] = 2;
    for (const int row : {1, 2}) expected[row * kWidth + column] = table.times(unit.data(), tokens[row].id, 1)[0];
  }
  const Step step{upload(tokens), 4};
  const Matrix part = upload_matrix(table, 16, 16, 0, kWidth);
  const Rows out = poisoned_rows(4, kWidth);
  backend->run([&] { backend->embed(step, part, 16, 2, out); });
  EXPECT_LT(relative_error(download_rows(out), expected), 1e-6);
}

TANDEM_ON_EVERY_BACKEND(SplitRows);

}  // namespace
}  // namespace tandem::test
