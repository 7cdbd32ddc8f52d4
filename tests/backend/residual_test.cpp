// What happens between two blocks: the residual's update, and the norm after it.

#include <array>
#include <cmath>
#include <numeric>

#include "backend/fixture.h"

namespace tandem::test {
namespace {

using Residual = BackendTest;
using Doubles = std::vector<double>;

constexpr float kEpsilon = 0.125F;

double inverse_rms(const Doubles& x) {
  return 1 /
         std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / static_cast<double>(x.size()) + kEpsilon);
}

void append_normalized(const Doubles& x, const Floats& weight, Doubles& out) {
  const double factor = inverse_rms(x);
  for (size_t i = 0; i < x.size(); ++i) out.push_back(x[i] * factor * weight[i]);
}

double logistic(double x) { return (1 + std::tanh(x / 2)) / 2; }

TEST_P(Residual, ABlocksOutputIsAddedBeforeTheNorm) {
  constexpr int kTokens = 3;
  for (const int width : {16, 4112, 9008}) {
    const Floats state = normal(size_t{kTokens} * width);
    const Floats output = normal(state.size());
    const Floats weight = normal(width);
    Doubles sums;
    Doubles normalized;
    for (size_t i = 0; i < state.size(); ++i) {
      sums.push_back(state[i] + 0.25 * output[i]);
      if (sums.size() % width == 0) append_normalized({sums.end() - width, sums.end()}, weight, normalized);
    }
    const Rows residual = upload_rows(state, width);
    const Rows added = upload_rows(output, width);
    const Rows out = poisoned_rows(kTokens, width);
    const Rows again = poisoned_rows(kTokens, width);
    const float* uploaded = upload(weight);
    backend->run([&] {
      backend->add_and_norm(added, 0.25F, residual, uploaded, kEpsilon, out);
      backend->rms_norm(residual, uploaded, kEpsilon, again);
    });
    EXPECT_LT(worst_row_error(download_rows(residual), sums, width), 1e-6);
    EXPECT_LT(worst_row_error(download_rows(out), normalized, width), 1e-5);
    EXPECT_LT(worst_row_error(download_rows(again), normalized, width), 1e-5);
  }
}

TEST_P(Residual, ASigmoidGateScalesItsRow) {
  constexpr int kWidth = 1040;
  const Floats x = normal(size_t{3} * kWidth);
  const Floats gates = normal(3, 3);
  Doubles expected(x.size());
  for (size_t i = 0; i < x.size(); ++i) expected[i] = x[i] * logistic(gates[i / kWidth]);
  const Rows rows = upload_rows(x, kWidth);
  const Rows gate_rows = upload_rows(gates, 1);
  backend->run([&] { backend->sigmoid_gate(gate_rows, rows); });
  EXPECT_LT(worst_row_error(download_rows(rows), expected, kWidth), 1e-5);
}

// As the paper on mHC has it, cell by cell.
void make_doubly_stochastic(double* cells, int iterations, double epsilon) {
  const auto divide = [&](int line_step, int step, double slack) {
    for (int line = 0; line < 4; ++line) {
      double sum = slack;
      for (int i = 0; i < 4; ++i) sum += cells[line * line_step + i * step];
      for (int i = 0; i < 4; ++i) cells[line * line_step + i * step] /= sum;
    }
  };
  for (int i = 0; i < 16; ++i) cells[i] = std::exp(cells[i]);
  divide(4, 1, 0);
  for (int i = 0; i < 16; ++i) cells[i] += epsilon;
  for (int iteration = 0; iteration < iterations; ++iteration) {
    if (iteration > 0) divide(4, 1, epsilon);
    divide(1, 4, epsilon);
  }
}

TEST_P(Residual, HyperConnectionsTakeInABlockAndMixAnew) {
  constexpr int kIterations = 5;
  constexpr float kMixEpsilon = 0.01F;
  for (const auto& [hidden, tokens] : {std::pair{160, 1}, {8224, 2}, {2080, 300}}) {
    const size_t width = size_t{kResiduals} * hidden;
    const Floats projection = normal(kHyperMixes * width, 2 / std::sqrt(static_cast<float>(width)));
    const Floats base = normal(kHyperMixes);
    const Floats scale{0.5F, 0.75F, 1.5F};
    const Floats weight = normal(hidden);
    const Floats state = normal(tokens * width);
    const Floats output = normal(static_cast<size_t>(tokens) * hidden);
    const Floats old_mixes = normal(static_cast<size_t>(tokens) * kHyperMixes, 0.5F);
    Doubles states;
    Doubles all_mixes;
    Doubles inputs;
    for (size_t token = 0; token < static_cast<size_t>(tokens); ++token) {
      Doubles own(width);
      for (size_t i = 0; i < width; ++i) {
        const float* to = &old_mixes[token * kHyperMixes + i / hidden];
        own[i] = double{to[4]} * output[token * hidden + i % hidden];
        for (size_t from = 0; from < 4; ++from)
          own[i] += double{to[8 + 4 * from]} * state[token * width + from * hidden + i % hidden];
      }
      const double factor = inverse_rms(own);
      std::array<double, kHyperMixes> mixes{};
      for (size_t i = 0; i < kHyperMixes; ++i) {
        const double projected = std::inner_product(own.begin(), own.end(), &projection[i * width], 0.0) * factor;
        const double logit = projected * scale[std::min<size_t>(i / 4, 2)] + base[i];
        mixes[i] = i < 4 ? logistic(logit) + kMixEpsilon : i < 8 ? 2 * logistic(logit) : logit;
      }
      make_doubly_stochastic(&mixes[8], kIterations, kMixEpsilon);
      Doubles collapsed(hidden);
      for (size_t i = 0; i < width; ++i) collapsed[i % hidden] += mixes[i / hidden] * own[i];
      append_normalized(collapsed, weight, inputs);
      states.insert(states.end(), own.begin(), own.end());
      all_mixes.insert(all_mixes.end(), mixes.begin(), mixes.end());
    }
    HyperConnection connection{upload(projection), upload(base), upload(scale), kHyperMixes,
                               kIterations,        kMixEpsilon,  kEpsilon,      upload(weight)};
    const Rows residuals = upload_rows(state, static_cast<int>(width));
    const Rows added = upload_rows(output, hidden);
    const Rows mixes = upload_rows(old_mixes, kHyperMixes);
    const Rows out = poisoned_rows(tokens, hidden);
    backend->run([&] { backend->mix_residuals(added, connection, residuals, mixes, out); });
    EXPECT_LT(worst_row_error(download_rows(mixes), all_mixes, kHyperMixes), 1e-5) << hidden;
    EXPECT_LT(worst_row_error(download_rows(out), inputs, hidden), 1e-5) << hidden;

    connection.outputs = kResiduals;
    const Rows again = poisoned_rows(tokens, hidden);
    backend->run([&] { backend->mix_residuals({}, connection, residuals, mixes, again); });
    EXPECT_LT(worst_row_error(download_rows(again), inputs, hidden), 1e-5) << hidden;
    EXPECT_LT(worst_row_error(download_rows(residuals), states, hidden), 1e-6) << hidden;
  }
}

// At the published widths, where a GPU's threads each take several channels.
TEST_P(Residual, GatedResidualsTakeInABlockRecallAndMix) {
  constexpr size_t kTokens = 3;
  for (const int hidden : {160, 2560, 5120}) {
    const int width = kResiduals * hidden;
    const Floats state = normal(kTokens * width);
    const Floats keys = normal(state.size());
    const Floats mix_gates = normal(state.size());
    const Floats output = normal(kTokens * hidden);
    const Floats values = normal(output.size());
    const Floats gates = normal(kTokens * kResiduals);
    const Floats weight = normal(width);
    Doubles normalized;
    Doubles recalled;
    Doubles mixed(output.size());
    for (size_t run = 0; run < gates.size(); ++run) {
      const size_t narrow = run / kResiduals * hidden;
      const auto first = static_cast<std::ptrdiff_t>(run * hidden);
      const Floats own_weight(weight.begin() + first % width, weight.begin() + first % width + hidden);
      const Doubles key(keys.begin() + first, keys.begin() + first + hidden);
      Doubles own(hidden);
      for (int i = 0; i < hidden; ++i) own[i] = state[first + i] + 2 * logistic(gates[run]) * output[narrow + i];
      append_normalized(own, own_weight, normalized);
      const double score = std::inner_product(key.begin(), key.end(), normalized.begin() + first, 0.0) *
                           inverse_rms(key) / std::sqrt(hidden);
      for (int i = 0; i < hidden; ++i) {
        mixed[narrow + i] += logistic(mix_gates[first + i]) * normalized[first + i];
        recalled.push_back(own[i] + logistic(score / std::sqrt(std::abs(score))) * values[narrow + i]);
      }
    }
    const Rows residuals = upload_rows(state, width);
    const Rows added = upload_rows(output, hidden);
    const Rows gate_rows = upload_rows(gates, kResiduals);
    const Rows mix_rows = upload_rows(mix_gates, width);
    const Rows each = poisoned_rows(kTokens, width);
    const Rows sum = poisoned_rows(kTokens, hidden);
    const Recall recall{upload_rows(keys, width), upload_rows(values, hidden), upload(weight), nullptr, kEpsilon};
    backend->run([&] {
      backend->add_and_norm_each(added, gate_rows, residuals, recall.weights, kEpsilon, each);
      backend->gate_and_sum(mix_rows, each, sum);
      backend->recall(recall, residuals);
    });
    EXPECT_LT(worst_row_error(download_rows(each), normalized, hidden), 1e-5) << hidden;
    EXPECT_LT(worst_row_error(download_rows(sum), mixed, hidden), 1e-5) << hidden;
    EXPECT_LT(worst_row_error(download_rows(residuals), recalled, hidden), 1e-5) << hidden;
  }
}

TANDEM_ON_EVERY_BACKEND(Residual);

}  // namespace
}  // namespace tandem::test
