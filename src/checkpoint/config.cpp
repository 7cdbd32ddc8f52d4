#include "checkpoint/config.h"

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/file.h"
#include "base/json.h"
#include "base/strings.h"

namespace tandem {
namespace {

using Json = nlohmann::json;

// Quantised models list every module in their config, which takes megabytes.
constexpr uint64_t kMaxConfigBytes = 16'000'000;

[[noreturn]] void refuse_value(const Config& config, std::string_view key, std::string_view wanted, const Json& value) {
  config.refuse(key, fmt::format("must be {}, but is {}", wanted, json_excerpt(value)));
}

template <class T>
T fallback_for(const Config& config, std::string_view key, std::optional<T> fallback) {
  if (!fallback) config.refuse(key, "is missing");
  return *std::move(fallback);
}

// 4096.0 counts: some converters write every number as a float.
bool is_integer_within(const Json& value, int min, int max) {
  if (!value.is_number()) return false;
  const auto number = value.get<double>();
  return number >= min && number <= max && number == std::floor(number);
}

}  // namespace

struct Config::Node {
  std::shared_ptr<const Json> object;  // a section shares its parent's, which can take megabytes
  std::string file;
  std::string prefix;  // the keys that lead here, each followed by a dot

  [[nodiscard]] const Json* find(std::string_view key) const {
    const auto found = object->find(key);
    return found == object->end() || found->is_null() ? nullptr : &*found;
  }

  [[nodiscard]] Json list(std::string_view key) const {
    const Json* value = find(key);
    if (value == nullptr) return Json::array();
    return value->is_array() ? *value : Json::array({*value});
  }
};

Config::Config(std::shared_ptr<const Node> node) : node_(std::move(node)) {}

Config Config::load(const std::filesystem::path& file) {
  return parse(read_small_file(file, kMaxConfigBytes), file.string());
}

Config Config::parse(std::string_view json, std::string file) {
  Json object = parse_json_object(json, file);
  return of(std::move(object), std::move(file));
}

Config Config::of(Json object, std::string file) {
  return Config(
      std::make_shared<const Node>(Node{std::make_shared<const Json>(std::move(object)), std::move(file), ""}));
}

Config Config::holding(Json object, std::string_view further_prefix) const {
  return Config(std::make_shared<const Node>(
      Node{std::make_shared<const Json>(std::move(object)), node_->file, node_->prefix + std::string(further_prefix)}));
}

bool Config::has(std::string_view key) const { return node_->find(key) != nullptr; }

int Config::integer(std::string_view key, int min, int max, std::optional<int> fallback) const {
  const Json* value = node_->find(key);
  if (value == nullptr) return fallback_for(*this, key, fallback);
  if (!is_integer_within(*value, min, max)) {
    refuse_value(*this, key, min == max ? std::to_string(min) : fmt::format("an integer from {} to {}", min, max),
                 *value);
  }
  return value->get<int>();
}

double Config::number(std::string_view key, std::optional<double> fallback) const {
  const Json* value = node_->find(key);
  if (value == nullptr) return fallback_for(*this, key, fallback);
  if (!value->is_number()) refuse_value(*this, key, "a finite number", *value);
  return value->get<double>();
}

bool Config::flag(std::string_view key, bool fallback) const {
  const Json* value = node_->find(key);
  if (value == nullptr) return fallback;
  if (!value->is_boolean()) refuse_value(*this, key, "true or false", *value);
  return value->get<bool>();
}

std::string Config::text(std::string_view key, std::optional<std::string> fallback) const {
  const Json* value = node_->find(key);
  if (value == nullptr) return fallback_for(*this, key, std::move(fallback));
  if (!value->is_string()) refuse_value(*this, key, "a string", *value);
  return value->get<std::string>();
}

std::vector<int> Config::integers(std::string_view key) const {
  using Limits = std::numeric_limits<int>;
  const Json list = node_->list(key);
  for (const Json& item : list) {
    if (!is_integer_within(item, Limits::min(), Limits::max())) {
      refuse(key, fmt::format("must hold 32-bit integers, but holds {}", json_excerpt(item)));
    }
  }
  return list.get<std::vector<int>>();
}

std::vector<uint64_t> Config::large_integers(std::string_view key) const {
  const Json list = node_->list(key);
  for (const Json& item : list) {
    if (!item.is_number_integer() || item.get<double>() < 0)
      refuse(key, fmt::format("must hold 64-bit integers from 0 on, but holds {}", json_excerpt(item)));
  }
  return list.get<std::vector<uint64_t>>();
}

std::vector<double> Config::numbers(std::string_view key) const {
  const Json list = node_->list(key);
  for (const Json& item : list) {
    if (!item.is_number()) refuse(key, fmt::format("must hold finite numbers, but holds {}", json_excerpt(item)));
  }
  return list.get<std::vector<double>>();
}

std::vector<bool> Config::flags(std::string_view key) const {
  const Json list = node_->list(key);
  for (const Json& item : list) {
    if (!item.is_boolean()) refuse(key, fmt::format("must hold true or false, but holds {}", json_excerpt(item)));
  }
  return list.get<std::vector<bool>>();
}

std::vector<std::string> Config::texts(std::string_view key) const {
  const Json list = node_->list(key);
  for (const Json& item : list) {
    if (!item.is_string()) refuse(key, fmt::format("must hold strings, but holds {}", json_excerpt(item)));
  }
  return list.get<std::vector<std::string>>();
}

Config Config::section(std::string_view key) const {
  const Json* value = node_->find(key);
  if (value == nullptr) return holding(Json::object(), fmt::format("{}.", key));
  if (!value->is_object()) refuse_value(*this, key, "an object", *value);
  return Config(std::make_shared<const Node>(
      Node{{node_->object, value}, node_->file, fmt::format("{}{}.", node_->prefix, key)}));
}

bool Config::has_section(std::string_view key) const { return has(key) && node_->find(key)->is_object(); }

Config Config::under(std::string_view prefix) const {
  Json object = Json::object();
  for (const auto& [key, value] : node_->object->items()) {
    if (key.starts_with(prefix)) object[key.substr(prefix.size())] = value;
  }
  return holding(std::move(object), prefix);
}

std::vector<std::string> Config::keys() const {
  std::vector<std::string> keys;
  for (const auto& [key, value] : node_->object->items()) keys.push_back(key);
  return keys;
}

std::string Config::dump() const { return node_->object->dump(-1, ' ', false, Json::error_handler_t::replace); }

Config Config::with(const std::string& key, Json value) const {
  Json object = *node_->object;
  object[key] = std::move(value);
  return holding(std::move(object));
}

Config Config::with_section(const std::string& key, const Config& section) const {
  return with(key, *section.node_->object);
}

Config Config::with_defaults(const Config& defaults) const {
  Json object = *defaults.node_->object;
  object.update(*node_->object);
  return holding(std::move(object));
}

Config Config::updated(const Config& changes) const { return holding(*changes.with_defaults(*this).node_->object); }

Config Config::only(std::string_view kept) const {
  Json object = Json::object();
  for (const auto& [key, value] : node_->object->items()) {
    if (!value.is_null() && is_among(key, kept)) object[key] = value;
  }
  return holding(std::move(object));
}

void Config::require_known_keys(std::string_view known) const {
  for (const std::string& key : keys()) {
    if (has(key) && !is_among(key, known)) refuse_unknown(key);
  }
}

void Config::refuse_unknown(std::string_view key) const {
  refuse(key, "is a setting that Tandem does not know, and it may change the maths; use another release of the model");
}

void Config::refuse(std::string_view key, std::string_view problem) const {
  // Keys come from the file, so they may be long or hold line breaks.
  const std::string path = json_excerpt(node_->prefix + std::string(key), 200);
  fail("{}: {} {}", node_->file, std::string_view(path).substr(1, path.size() - 2), problem);
}

}  // namespace tandem
