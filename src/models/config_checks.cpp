#include "models/config_checks.h"

#include <fmt/core.h>

#include <climits>
#include <cmath>

#include <algorithm>
#include <bit>
#include <iterator>

#include "backend/views.h"

namespace tandem {
namespace {

template <class T>
void require_equal(const Config& config, std::string_view key, const T& found, const T& supported) {
  if (found == supported) return;
  config.refuse(key, fmt::format("is {}, but only {} is supported; choose another model", found, supported));
}

}  // namespace

int read_multiple(const Config& config, std::string_view key, int multiple, int max, std::optional<int> fallback) {
  const int value = config.integer(key, 1, max, fallback);
  if (value % multiple != 0 || value < 1 || value > max) {
    config.refuse(key, fmt::format("is {}, but only multiples of {} up to {} are supported", value, multiple, max));
  }
  return value;
}

float read_positive(const Config& config, std::string_view key, std::optional<double> fallback) {
  const auto value = static_cast<float>(config.number(key, fallback));
  if (!(value > 0) || std::isinf(value)) config.refuse(key, "must be a positive number");
  return value;
}

void require_text(const Config& config, std::string_view key, const std::string& value) {
  require_equal(config, key, config.text(key, value), value);
}

void require_flag(const Config& config, std::string_view key, bool value) {
  require_equal(config, key, config.flag(key, value), value);
}

void require_integer(const Config& config, std::string_view key, int value) {
  require_equal(config, key, config.integer(key, INT_MIN, INT_MAX, value), value);
}

std::vector<int> read_layer_list(const Config& config, std::string_view key, int first) {
  std::vector<int> layers = config.integers(key);
  for (int least = first; int& layer : layers) {
    if (layer < least || layer > kMaxLayers)
      config.refuse(key,
                    fmt::format("must list layers in ascending order, from {} on; use the model's own config", first));
    least = layer + 1;
    layer -= first;
  }
  return layers;
}

int read_block_shift(const Config& config, std::string_view key) {
  const unsigned tokens = config.integer(key, 2, kPageTokens);
  if (!std::has_single_bit(tokens)) config.refuse(key, "must be a power of two; choose another model");
  return std::countr_zero(tokens);
}

double read_gguf_swiglu_limit(const Config& own) {
  std::vector<double> limits = own.numbers("swiglu_clamp_exp");
  std::ranges::copy(own.numbers("swiglu_clamp_shexp"), std::back_inserter(limits));
  if (limits.empty() || std::ranges::count(limits, limits.front()) != std::ssize(limits))
    own.refuse("swiglu_clamp_exp", "must give one limit for all experts; convert the model again");
  return limits.front();
}

int read_hidden(const Config& config) { return read_multiple(config, "hidden_size", kColumnMultiple, kMaxWidth); }

}  // namespace tandem
