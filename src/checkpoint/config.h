#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tandem {

// A JSON object from config.json, or a GGUF's metadata. A null counts as absent. A missing key without a
// fallback, a wrong type or a value out of range throws an Error that names the file and the key.
class Config {
 public:
  static Config load(const std::filesystem::path& file);
  static Config parse(std::string_view json, std::string file);
  static Config of(nlohmann::json object, std::string file);

  [[nodiscard]] bool has(std::string_view key) const;
  [[nodiscard]] int integer(std::string_view key, int min, int max, std::optional<int> fallback = {}) const;
  [[nodiscard]] double number(std::string_view key, std::optional<double> fallback = {}) const;
  [[nodiscard]] bool flag(std::string_view key, bool fallback) const;
  [[nodiscard]] std::string text(std::string_view key, std::optional<std::string> fallback = {}) const;
  // A single value counts as a list of one, and an absent key as an empty list.
  [[nodiscard]] std::vector<int> integers(std::string_view key) const;
  [[nodiscard]] std::vector<uint64_t> large_integers(std::string_view key) const;  // none is negative
  [[nodiscard]] std::vector<double> numbers(std::string_view key) const;
  [[nodiscard]] std::vector<bool> flags(std::string_view key) const;
  [[nodiscard]] std::vector<std::string> texts(std::string_view key) const;
  // The nested object, empty if absent.
  [[nodiscard]] Config section(std::string_view key) const;
  [[nodiscard]] bool has_section(std::string_view key) const;
  // The keys that start with `prefix`, without it. GGUF groups its keys in this way.
  [[nodiscard]] Config under(std::string_view prefix) const;
  // Includes those whose value is null.
  [[nodiscard]] std::vector<std::string> keys() const;
  // As JSON with sorted keys.
  [[nodiscard]] std::string dump() const;

  // Changed copies. Messages about them name this config's file and section.
  [[nodiscard]] Config with(const std::string& key, nlohmann::json value) const;
  [[nodiscard]] Config with_section(const std::string& key, const Config& section) const;
  [[nodiscard]] Config with_defaults(const Config& defaults) const;
  [[nodiscard]] Config updated(const Config& changes) const;
  // `kept` is a list of keys with spaces between them.
  [[nodiscard]] Config only(std::string_view kept) const;

  // Throws for a key with a value that is not among `known`, a list of keys with spaces between them.
  void require_known_keys(std::string_view known) const;
  // Throws "<file>: <path of key> <problem>".
  [[noreturn]] void refuse(std::string_view key, std::string_view problem) const;
  [[noreturn]] void refuse_unknown(std::string_view key) const;

 private:
  struct Node;
  explicit Config(std::shared_ptr<const Node> node);
  [[nodiscard]] Config holding(nlohmann::json object, std::string_view further_prefix = {}) const;

  std::shared_ptr<const Node> node_;
};

}  // namespace tandem
