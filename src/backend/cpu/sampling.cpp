#include "backend/cpu/sampling.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <vector>

namespace tandem::cpu {
namespace {

// The lowest of `values` that top-p keeps. They are log-probabilities up to a constant, the highest being 0.
float top_p_cut(const Kernels& kernels, const std::vector<float>& values, float top_p) {
  std::vector<float> likely = values;
  const double total = kernels.exponentiate(likely.data(), static_cast<int>(likely.size()), 0);
  // Tokens below this bound cannot add up to the part that is cut off, so they need no sorting.
  const double bound = std::log((1 - top_p) * total / static_cast<double>(values.size())) - 1;
  likely.clear();
  std::ranges::copy_if(values, std::back_inserter(likely), [&](float value) { return value >= bound; });
  std::ranges::sort(likely, std::greater{});
  double mass = 0;
  for (const float value : likely) {
    mass += std::exp(value);
    if (mass >= top_p * total) return value;
  }
  return likely.back();
}

int draw(const Kernels& kernels, std::span<const float> logits, const SampleSpec& spec) {
  std::vector<float> values(logits.begin(), logits.end());
  for (const LogitEdit& edit : std::span(spec.edits, spec.edit_count))
    values[edit.token] = edit.apply(logits[edit.token]);
  for (size_t token = 0; spec.allowed != nullptr && token < values.size(); ++token) {
    if ((spec.allowed[token / 32] >> token % 32 & 1) == 0) values[token] = -INFINITY;
  }
  const auto best = std::ranges::max_element(values);
  const float peak = *best;
  if (!std::isfinite(peak)) return -1;
  if (spec.temperature == 0) return static_cast<int>(best - values.begin());

  for (float& value : values) value = (value - peak) / spec.temperature;
  float cut = std::log(spec.min_p);
  if (spec.top_k > 0 && spec.top_k < std::ssize(values)) {
    std::vector<float> order = values;
    std::ranges::nth_element(order, order.begin() + spec.top_k - 1, std::greater{});
    cut = std::max(cut, order[spec.top_k - 1]);
  }
  if (spec.top_p < 1) cut = std::max(cut, top_p_cut(kernels, values, spec.top_p));

  int chosen = -1;
  float record = -INFINITY;
  for (int token = 0; token < std::ssize(values); ++token) {
    if (values[token] < cut) continue;
    const float perturbed = values[token] + spec.gumbel_noise(token);
    if (perturbed > record) {
      record = perturbed;
      chosen = token;
    }
  }
  return chosen;
}

}  // namespace

void sample(const Kernels& kernels, std::span<const float> logits, const SampleSpec& spec, Sample& result) {
  result.chosen = {-1, 0};
  if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) return;
  const float peak = std::ranges::max(logits);
  std::vector<float> scratch(logits.begin(), logits.end());
  const float log_total = std::log(kernels.exponentiate(scratch.data(), static_cast<int>(scratch.size()), peak));
  const auto scored = [&](int token) { return TokenLogprob{token, logits[token] - peak - log_total}; };

  if (spec.top_count > 0) {
    std::vector<int> order(logits.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::partial_sort(order, order.begin() + spec.top_count,
                              [&](int a, int b) { return logits[a] > logits[b] || (logits[a] == logits[b] && a < b); });
    std::transform(order.begin(), order.begin() + spec.top_count, result.top, scored);
  }
  const int token = spec.given_token >= 0 ? spec.given_token : draw(kernels, logits, spec);
  if (token >= 0) result.chosen = scored(token);
}

}  // namespace tandem::cpu
