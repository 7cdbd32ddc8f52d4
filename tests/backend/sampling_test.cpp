#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/fixture.h"

namespace tandem::test {
namespace {

class Sampling : public BackendTest {
 protected:
  static constexpr int kVocabulary = 2051;
  static constexpr std::array kTokens{2050, 7, 1024, 300, 0};
  static constexpr std::array kProbabilities{0.4, 0.3, 0.15, 0.1, 0.05};

  static Floats five_likely_tokens() {
    Floats logits(kVocabulary, -80);
    for (size_t i = 0; i < kTokens.size(); ++i)
      logits[kTokens[i]] = static_cast<float>(3 + std::log(kProbabilities[i]));
    return logits;
  }

  std::vector<Sample> draw(const Floats& logits, SampleSpec spec, int count, const std::vector<LogitEdit>& edits = {}) {
    const Buffer shared_edits = backend->allocate_mapped(sizeof(LogitEdit) * edits.size());
    const Buffer shared_specs = backend->allocate_mapped(sizeof(SampleSpec) * count);
    const Buffer shared_samples = backend->allocate_mapped(sizeof(Sample) * count);
    std::ranges::copy(edits, reinterpret_cast<LogitEdit*>(shared_edits.get()));
    spec.edits = reinterpret_cast<LogitEdit*>(shared_edits.get());
    spec.edit_count = static_cast<int>(edits.size());
    auto* specs = reinterpret_cast<SampleSpec*>(shared_specs.get());
    auto* samples = reinterpret_cast<Sample*>(shared_samples.get());
    seeds.resize(count);
    for (int i = 0; i < count; ++i) {
      spec.seed = seeds[i] = uint64_t{random()} << 32 | random();
      specs[i] = spec;
    }
    const Rows rows{upload(logits), count, static_cast<int>(logits.size()), 0};
    backend->run([&] { backend->sample(rows, specs, samples); });
    return {samples, samples + count};
  }

  // Each count within 4.5 standard deviations, which for a weight of zero means never.
  void expect_frequencies(const SampleSpec& spec, std::array<double, 5> weights) {
    constexpr int kDraws = 2000;
    const std::vector<Sample> samples = draw(five_likely_tokens(), spec, kDraws);
    double total = 0;
    for (const double weight : weights) total += weight;
    for (size_t i = 0; i < kTokens.size(); ++i) {
      const double p = weights[i] / total;
      const auto count = std::ranges::count(samples, kTokens[i], [](const Sample& s) { return s.chosen.token; });
      EXPECT_NEAR(count, p * kDraws, 4.5 * std::sqrt(kDraws * p * (1 - p))) << "token " << kTokens[i];
    }
  }

  std::vector<uint64_t> seeds;  // of the latest draws
};

TEST_P(Sampling, FrequenciesFollowTemperatureAndCuts) {
  expect_frequencies({.temperature = 1}, kProbabilities);
  expect_frequencies({.temperature = 0.5}, {0.16, 0.09, 0.0225, 0.01, 0.0025});
  expect_frequencies({.temperature = 1, .top_k = 2}, {0.4, 0.3, 0, 0, 0});
  expect_frequencies({.temperature = 1, .top_p = 0.72F}, {0.4, 0.3, 0.15, 0, 0});
  expect_frequencies({.temperature = 1, .top_p = 1e-12F}, {1, 0, 0, 0, 0});
  expect_frequencies({.temperature = 1, .min_p = 0.2F}, {0.4, 0.3, 0.15, 0.1, 0});
  expect_frequencies({.temperature = 1e-30F}, {1, 0, 0, 0, 0});
}

TEST_P(Sampling, AMaskComesBeforeTheCuts) {
  const Array<uint32_t> mask{backend->allocate_mapped(sizeof(uint32_t) * ceil_div(kVocabulary, 32))};
  EXPECT_EQ(draw(five_likely_tokens(), {.allowed = mask.get()}, 1)[0].chosen.token, -1);
  for (const int token : {2049, 1024, 300, 0}) mask.get()[token / 32] |= 1U << token % 32;
  expect_frequencies({.temperature = 1, .top_k = 2, .allowed = mask.get()}, {0, 0, 0.15, 0.1, 0});
  const Sample greedy = draw(five_likely_tokens(), {.allowed = mask.get()}, 1)[0];
  EXPECT_EQ(greedy.chosen.token, 1024);
  EXPECT_NEAR(greedy.chosen.logprob, std::log(0.15), 1e-5);
}

TEST_P(Sampling, ReportsTheModelsOwnLogProbabilities) {
  const Sample sample = draw(five_likely_tokens(), {.top_count = 7}, 1, {{2050, 2, 0}, {300, 1, 5}})[0];
  EXPECT_EQ(sample.chosen.token, 300);
  EXPECT_NEAR(sample.chosen.logprob, std::log(0.1), 1e-5);
  for (size_t i = 0; i < kTokens.size(); ++i) {
    EXPECT_EQ(sample.top[i].token, kTokens[i]);
    EXPECT_NEAR(sample.top[i].logprob, std::log(kProbabilities[i]), 1e-5);
  }
  EXPECT_EQ(sample.top[5].token, 1);
  EXPECT_EQ(sample.top[6].token, 2);
  EXPECT_NEAR(draw(five_likely_tokens(), {.given_token = 9}, 1)[0].chosen.logprob, -83, 1e-4);
  EXPECT_EQ(draw(five_likely_tokens(), {}, 1, {{2050, 2, 0}})[0].chosen.token, 7);
}

// A GPU shares a row of this length among many blocks. Tokens are in a random order of likelihood, and the noise of
// each draw is the specification's own, so the winner is known.
TEST_P(Sampling, AWholeVocabularyHasTheSameCutsAndScores) {
  constexpr int kTokenCount = 129'283;
  const Floats logits = normal(kTokenCount, 3);
  std::vector<int> order(kTokenCount);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](int token) { return logits[token]; });
  double total = 0;
  for (const float logit : logits) total += std::exp(double{logit});
  const Array<uint32_t> mask{backend->allocate_mapped(sizeof(uint32_t) * ceil_div(kTokenCount, 32))};
  std::fill_n(mask.get(), ceil_div(kTokenCount, 32), 0x5a5a5a5a);
  const std::vector<LogitEdit> edits{{order[0], 4, 0}, {order[3], 1, -INFINITY}, {kTokenCount - 2, 1, 14}};

  for (SampleSpec spec :
       {SampleSpec{.top_k = 40, .top_p = 0.95F}, {.top_p = 0.3F}, {.top_k = 7, .allowed = mask.get()}}) {
    spec.temperature = 1.25F;
    spec.top_count = 20;
    std::vector<std::pair<double, int>> edited;
    for (int token = 0; token < kTokenCount; ++token) {
      const auto edit = std::ranges::find(edits, token, &LogitEdit::token);
      const float logit = edit != edits.end() ? edit->apply(logits[token]) : logits[token];
      if (spec.allowed == nullptr || (0x5a >> token % 8 & 1) != 0) edited.emplace_back(logit / spec.temperature, token);
    }
    std::ranges::sort(edited, std::greater{});
    double left = 0;
    for (const auto& [value, token] : edited) left += spec.top_p * std::exp(value);
    size_t kept = 0;
    while (left > 0 && (spec.top_k == 0 || kept < static_cast<size_t>(spec.top_k)))
      left -= std::exp(edited[kept++].first);
    for (const int rows : {1, 3, 1, 3}) {
      const std::vector<Sample> samples = draw(logits, spec, rows, edits);
      for (int row = 0; row < rows; ++row) {
        spec.seed = seeds[row];
        const int winner = std::ranges::max(std::span(edited).first(kept), {}, [&](const auto& each) {
                             return each.first + spec.gumbel_noise(each.second);
                           }).second;
        EXPECT_EQ(samples[row].chosen.token, winner);
        EXPECT_NEAR(samples[row].chosen.logprob, logits[winner] - std::log(total), 1e-4);
        for (int place = 0; place < spec.top_count; ++place) {
          EXPECT_EQ(samples[row].top[place].token, order[place]);
          EXPECT_NEAR(samples[row].top[place].logprob, logits[order[place]] - std::log(total), 1e-4);
        }
      }
    }
  }
  EXPECT_EQ(draw(logits, {}, 1)[0].chosen.token, order[0]);
}

TEST_P(Sampling, NeverDrawsFromLogitsThatAreNotFinite) {
  for (const float bad : {NAN, -NAN, INFINITY, -INFINITY}) {
    Floats logits = five_likely_tokens();
    logits[1500] = bad;
    EXPECT_EQ(draw(logits, {.temperature = 1}, 1)[0].chosen.token, -1);
    EXPECT_EQ(draw(logits, {.given_token = 7}, 1)[0].chosen.token, -1);
  }
}

TANDEM_ON_EVERY_BACKEND(Sampling);

}  // namespace
}  // namespace tandem::test
