#include "layers/rope.h"

#include <fmt/core.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <numbers>

namespace tandem {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// Blends each frequency with itself divided by `factor`. `share(pair)`, clamped to [0, 1], is the weight of the latter.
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
  const double implied = weight != 0 && all_weight != 0 ? magnitude(weight) / magnitude(all_weight) : magnitude(1);
  // transformers' attention_factor replaces the implied magnitude, and SGLang's attn_factor multiplies it.
  return static_cast<float>(scaling.number("attention_factor", implied * scaling.number("attn_factor", 1)));
}

void divide_frequencies(std::vector<float>& frequencies, const Config& scaling) {
  const std::vector<double> divisors = scaling.numbers("frequency_divisors");
  const auto is_sound = [](double divisor) { return divisor > 0 && std::isfinite(divisor); };
  if (divisors.size() != frequencies.size() || !std::ranges::all_of(divisors, is_sound)) {
    scaling.refuse("frequency_divisors",
                   fmt::format("(tensor rope_freqs.weight) must hold {} positive numbers; convert the model again",
                               frequencies.size()));
  }
  for (size_t pair = 0; pair < frequencies.size(); ++pair) frequencies[pair] /= static_cast<float>(divisors[pair]);
}

RopeFrequencies plain_frequencies(int dimensions, double theta) {
  RopeFrequencies frequencies;
  // In FP32, as the models were trained.
  for (int i = 0; i < dimensions; i += 2) {
    frequencies.of_pair.push_back(
        1 / std::pow(static_cast<float>(theta), static_cast<float>(i) / static_cast<float>(dimensions)));
  }
  return frequencies;
}

}  // namespace

RopeFrequencies scaled_frequencies(int dimensions, double theta, const Config& scaling, int max_positions) {
  RopeFrequencies result = plain_frequencies(dimensions, theta);
  if (scaling.has("frequency_divisors")) divide_frequencies(result.of_pair, scaling);
  const std::string type = scaling.text("rope_type", scaling.has("factor") ? std::nullopt : std::optional("default"));
  if (type == "default") return result;
  if (type != "linear" && type != "llama3" && type != "yarn") {
    scaling.refuse("rope_type", fmt::format("is {:.60}, but only linear, llama3 and yarn are supported", type));
  }
  if (!scaling.has("factor"))
    scaling.refuse("factor", "is missing; give the published rope_scaling with --json-model-override-args");
  const double factor = scaling.number("factor");
  if (!(factor > 0)) scaling.refuse("factor", "must be positive");
  const double trained = scaling.integer("original_max_position_embeddings", 1, INT_MAX, max_positions);

  if (type == "linear") {
    slow_down(result.of_pair, factor, [](size_t /*pair*/) { return 1.0; });
  } else if (type == "llama3") {
    const double low = scaling.number("low_freq_factor");
    const double high = scaling.number("high_freq_factor");
    if (!(high > low)) scaling.refuse("high_freq_factor", "must be above low_freq_factor");
    slow_down(result.of_pair, factor,
              [&](size_t pair) { return (high - trained * result.of_pair[pair] / kTurn) / (high - low); });
  } else {
    if (scaling.number("extrapolation_factor", 1) != 1)
      scaling.refuse("extrapolation_factor", "is not 1, which is not supported; choose another model");
    // The index of the pair that makes this many turns over the trained length.
    const auto pair_of = [&](const char* key, double usual_turns) {
      const double turns = scaling.number(key, usual_turns);
      if (!(turns > 0)) scaling.refuse(key, "must be positive");
      return dimensions * std::log(trained / (turns * kTurn)) / (2 * std::log(theta));
    };
    double low = pair_of("beta_fast", 32);
    double high = pair_of("beta_slow", 1);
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
  if (scaling.text("rope_type", "default") == "default") return 1;
  return static_cast<float>(std::pow(yarn_gain(scaling.number("factor", 1), scaling.number("mscale_all_dim", 0)), 2));
}

Rotation::Rotation(DenseWeights& weights, const RopeFrequencies& frequencies, bool adjacent)
    : frequencies_(weights.constant(frequencies.of_pair)),
      pairs_(static_cast<int>(frequencies.of_pair.size())),
      adjacent_(adjacent),
      magnitude_(frequencies.magnitude) {}

}  // namespace tandem
