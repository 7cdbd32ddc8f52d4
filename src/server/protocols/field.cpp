#include "server/protocols/field.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace tandem::server {
namespace {

bool unset(const Json& value) {
  if (value.is_array()) return std::all_of(value.begin(), value.end(), unset);
  if (value.is_string()) return value.get_ref<const std::string&>().empty();
  if (value.is_boolean()) return !value.get<bool>();
  return value.empty();
}

// Takes 16.0 too, which some languages write for 16.
bool is_integer(const Json& value, int min, int max) {
  if (!value.is_number()) return false;
  const auto number = value.get<double>();
  return number >= min && number <= max && number == std::floor(number);
}

}  // namespace

Field::operator bool() const { return value_ != nullptr && !value_->is_null(); }
bool Field::is_null() const { return value_ != nullptr && value_->is_null(); }
bool Field::is_text() const { return *this && value_->is_string(); }
bool Field::is_list() const { return *this && value_->is_array(); }
bool Field::is_object() const { return *this && value_->is_object(); }
bool Field::is_unset() const { return !*this || unset(*value_); }

Field Field::operator[](std::string_view key) const {
  std::string path = path_.empty() ? std::string(key) : fmt::format("{}.{}", path_, key);
  if (!*this) return {nullptr, std::move(path)};
  if (!value_->is_object()) refuse("must be an object");
  const auto found = value_->find(key);
  return {found == value_->end() ? nullptr : &*found, std::move(path)};
}

std::vector<std::pair<std::string_view, Field>> Field::members() const {
  if (is_unset()) return {};
  if (!value_->is_object()) refuse("must be an object");
  std::vector<std::pair<std::string_view, Field>> members;
  for (const auto& [key, value] : value_->get_ref<const Json::object_t&>()) {
    members.emplace_back(key, Field(&value, fmt::format("{}.{:.40}", path_, key)));
  }
  return members;
}

size_t Field::size() const { return is_list() ? value_->size() : static_cast<size_t>(static_cast<bool>(*this)); }

Field Field::item(size_t index) const {
  if (!is_list()) return *this;
  return {index < size() ? &(*value_)[index] : nullptr, fmt::format("{}[{}]", path_, index)};
}

std::vector<Field> Field::items() const {
  constexpr size_t kMaxItems = 100'000;
  if (size() > kMaxItems) refuse(fmt::format("may hold at most {} items", kMaxItems));
  std::vector<Field> all;
  all.reserve(size());
  for (size_t i = 0; i < size(); ++i) all.push_back(item(i));
  return all;
}

Json Field::json() const { return *this ? *value_ : Json(); }

bool Field::flag(bool fallback) const {
  if (!*this) return fallback;
  if (!value_->is_boolean()) refuse("must be true or false");
  return value_->get<bool>();
}

float Field::number(float fallback) const {
  if (!*this) return fallback;
  if (!value_->is_number()) refuse("must be a number");
  if (std::abs(value_->get<double>()) > std::numeric_limits<float>::max()) refuse("is too large");
  return value_->get<float>();
}

int Field::integer(int fallback, int min, int max) const {
  if (!*this) return fallback;
  if (!is_integer(*value_, min, max)) refuse(fmt::format("must be a whole number from {} to {}", min, max));
  return value_->get<int>();
}

std::vector<int32_t> Field::integers() const {
  std::vector<int32_t> numbers(size());
  for (size_t i = 0; i < numbers.size(); ++i) {
    const Json& value = is_list() ? (*value_)[i] : *value_;
    if (!is_integer(value, INT32_MIN, INT32_MAX)) item(i).refuse("must be a whole number of 32 bits");
    numbers[i] = value.get<int32_t>();
  }
  return numbers;
}

std::optional<uint64_t> Field::bits() const {
  if (!*this) return std::nullopt;
  if (!value_->is_number_integer()) refuse("must be a whole number of 64 bits");
  return value_->get<uint64_t>();
}

std::string_view Field::text(std::string_view fallback) const {
  if (!*this) return fallback;
  if (!is_text()) refuse("must be a string");
  return value_->get_ref<const std::string&>();
}

void Field::refuse(std::string_view problem) const {
  fail<BadRequest>("{} {}", path_.empty() ? "The body" : path_, problem);
}

}  // namespace tandem::server
