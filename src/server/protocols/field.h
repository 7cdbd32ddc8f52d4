#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/json.h"

namespace tandem::server {

// A place in a request's JSON, which must outlive it. Null counts as absent. A value of the wrong type throws a
// BadRequest that gives the path to it.
class Field {
 public:
  explicit Field(const Json& body, std::string path = {}) : value_(&body), path_(std::move(path)) {}

  explicit operator bool() const;
  // Tells a null that was written from a key that was left out.
  [[nodiscard]] bool is_null() const;
  [[nodiscard]] bool is_text() const;
  [[nodiscard]] bool is_list() const;
  [[nodiscard]] bool is_object() const;
  // Absent, false, "", {}, or a list of only such values: what clients send for a feature they do not use.
  [[nodiscard]] bool is_unset() const;

  // Members of an absent object are absent.
  Field operator[](std::string_view key) const;
  [[nodiscard]] std::vector<std::pair<std::string_view, Field>> members() const;

  // Anything but a list counts as a list of one, and an absent value as an empty list.
  [[nodiscard]] size_t size() const;
  [[nodiscard]] Field item(size_t index) const;
  // Refuses more than 100,000.
  [[nodiscard]] std::vector<Field> items() const;

  [[nodiscard]] bool flag(bool fallback) const;
  [[nodiscard]] float number(float fallback) const;
  [[nodiscard]] int integer(int fallback, int min = INT32_MIN, int max = INT32_MAX) const;
  [[nodiscard]] std::vector<int32_t> integers() const;
  // Any 64-bit integer, signed or not.
  [[nodiscard]] std::optional<uint64_t> bits() const;
  [[nodiscard]] std::string_view text(std::string_view fallback = {}) const;

  // A deep copy of the value.
  [[nodiscard]] Json json() const;

  // Throws "<path> <problem>".
  [[noreturn]] void refuse(std::string_view problem) const;

 private:
  Field(const Json* value, std::string path) : value_(value), path_(std::move(path)) {}

  const Json* value_;
  std::string path_;
};

}  // namespace tandem::server
