#include "layers/rope.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <numbers>

namespace tandem {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// Slows each pair by `factor`, to the degree between 0 and 1 that `share` gives it.
template <class Share>
void slow_down(std::vector<float>& frequencies, double factor, const Share& share) {
  for (size_t pair = 0; pair < frequencies.size(); ++pair) {
    const double slowed = std::clamp(share(pair), 0.0, 1.0);
    frequencies[pair] = static_cast<float>(frequencies[pair] * (1 - slowed + slowed / factor));
  }
}

double yarn_gain(double factor, double weight) { return factor <= 1 ? 1 : 1 + 0.1 * weight * std::log(factor); }

float yarn_magnitude(const Config& scaling, double factor) {
  const auto magnitude = [&](double weight) { return yarn_gain(factor, weight); };
  const double weight = scaling.number("mscale", 0);
  const double all_weight = scaling.number("mscale_all_dim", 0);
  return static_cast<float>(scaling.number(
      "attention_factor", weight != 0 && all_weight != 0 ? magnitude(weight) / magnitude(all_weight) : magnitude(1)));
}

}  // namespace

RopeFrequencies plain_frequencies(int dimensions, double theta) {
  RopeFrequencies frequencies;
  // In FP32, as the models were trained.
  for (int i = 0; i < dimensions; i += 2) {
    frequencies.of_pair.push_back(
        1 / std::pow(static_cast<float>(theta), static_cast<float>(i) / static_cast<float>(dimensions)));
  }
  return frequencies;
}

RopeFrequencies scaled_frequencies(int dimensions, double theta, const Config& scaling, int max_positions) {
  RopeFrequencies result = plain_frequencies(dimensions, theta);
  const char* type_key = scaling.has("rope_type") ? "rope_type" : "type";
  const std::string type = scaling.text(type_key, scaling.has("factor") ? std::nullopt : std::optional("default"));
  if (type == "default") return result;
  if (type != "linear" && type != "llama3" && type != "yarn") {
    scaling.refuse(type_key, "is " + type + ", but only linear, llama3 and yarn are supported");
  }
  const double factor = scaling.number("factor");
  if (!(factor > 0)) scaling.refuse("factor", "must be positive");
  const double trained = scaling.integer("original_max_position_embeddings", 1, INT_MAX, max_positions);

  if (type == "linear") {
    slow_down(result.of_pair, factor, [](size_t /*pair*/) { return 1.0; });
  } else if (type == "llama3") {
    const double low = scaling.number("low_freq_factor");
    const double high = scaling.number("high_freq_factor");
    slow_down(result.of_pair, factor,
              [&](size_t pair) { return (high - trained * result.of_pair[pair] / kTurn) / (high - low); });
  } else {
    // The pair that makes this many turns over the trained length.
    const auto pair_of = [&](double turns) {
      return dimensions * std::log(trained / (turns * kTurn)) / (2 * std::log(theta));
    };
    double low = pair_of(scaling.number("beta_fast", 32));
    double high = pair_of(scaling.number("beta_slow", 1));
    if (scaling.flag("truncate", true)) {
      low = std::floor(low);
      high = std::ceil(high);
    }
    low = std::max(low, 0.0);
    high = std::min(high, dimensions - 1.0);
    slow_down(result.of_pair, factor,
              [&](size_t pair) { return (static_cast<double>(pair) - low) / (high == low ? 0.001 : high - low); });
    result.magnitude = yarn_magnitude(scaling, factor);
  }
  return result;
}

float yarn_score_gain(const Config& scaling) {
  return static_cast<float>(std::pow(yarn_gain(scaling.number("factor", 1), scaling.number("mscale_all_dim", 0)), 2));
}

Rotation::Rotation(DenseWeights& weights, const RopeFrequencies& frequencies, bool adjacent)
    : frequencies_(weights.constant(frequencies.of_pair)),
      pairs_(static_cast<int>(frequencies.of_pair.size())),
      adjacent_(adjacent),
      magnitude_(frequencies.magnitude) {}

}  // namespace tandem
