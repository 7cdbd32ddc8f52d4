#include "models/config_checks.h"

#include <fmt/core.h>

#include <climits>
#include <cmath>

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

int read_hidden(const Config& config) { return read_multiple(config, "hidden_size", kColumnMultiple, kMaxWidth); }

}  // namespace tandem
