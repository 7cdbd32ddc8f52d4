#include "cli/flag_parser.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "cli/suggestion.h"

namespace tandem {
namespace {

template <class Number>
std::optional<Number> to_number(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end()) return std::nullopt;
  return number;
}

bool looks_like_flag(std::string_view word) {
  const bool has_space = word.substr(0, word.find('=')).find(' ') != std::string_view::npos;
  return word.size() > 1 && word.starts_with('-') && !has_space && !to_number<double>(word);
}

}  // namespace

std::string FlagValue::path() const {
  if (text().empty()) refuse("a path");
  const char* home = std::getenv("HOME");
  if (home == nullptr || (text() != "~" && !text().starts_with("~/"))) return text();
  return home + text().substr(1);
}

const std::string& FlagValue::choice(std::initializer_list<std::string_view> choices) const {
  if (std::ranges::count(choices, text()) == 0) refuse(fmt::format("one of {}", fmt::join(choices, ", ")));
  return text();
}

const std::string& FlagValue::json_object() const {
  constexpr int kMaxDepth = 32;
  const auto check_depth = [&](int depth, auto /*event*/, const nlohmann::json& /*parsed*/) {
    if (depth > kMaxDepth) refuse(fmt::format("JSON that is nested at most {} deep", kMaxDepth));
    return true;
  };
  if (!nlohmann::json::parse(text(), check_depth, /*allow_exceptions=*/false).is_object())
    refuse(R"(a JSON object, in single quotes for the shell: '{"name": true}')");
  return text();
}

double FlagValue::number(double min, double max) const {
  const auto number = to_number<double>(text());
  if (!number || std::isnan(*number) || *number < min || *number > max) {
    refuse(fmt::format("a number from {} to {}", min, max));
  }
  return *number;
}

int FlagValue::integer(int min, int max) const {
  const auto number = to_number<int>(text());
  if (!number || *number < min || *number > max) {
    refuse(max == kAnySize ? fmt::format("a whole number of at least {}", min)
                           : fmt::format("a whole number from {} to {}", min, max));
  }
  return *number;
}

uint64_t FlagValue::natural() const {
  const auto number = to_number<uint64_t>(text());
  if (!number) refuse("a whole number of at least 0");
  return *number;
}

std::vector<int> FlagValue::integers(int min) const {
  std::vector<int> numbers;
  numbers.reserve(words_.size());
  for (const std::string& word : words_) numbers.push_back(FlagValue(flag_, {word}).integer(min));
  return numbers;
}

int FlagValue::size() const {
  constexpr std::array<std::pair<std::string_view, double>, 7> kUnits{
      {{"k", 1e3}, {"M", 1e6}, {"G", 1e9}, {"Ki", 0x1p10}, {"Mi", 0x1p20}, {"Gi", 0x1p30}, {"", 1}}};
  const std::string_view word = text();
  const auto& [suffix, unit] = *std::ranges::find_if(kUnits, [&](auto entry) { return word.ends_with(entry.first); });
  const double count = to_number<double>(word.substr(0, word.size() - suffix.size())).value_or(0) * unit;
  const bool valid = count >= 1 && count <= kAnySize && std::abs(count - std::round(count)) < 1e-6;
  if (!valid) refuse("a count such as 16384, 16k (16,000) or 16Ki (16,384)");
  return static_cast<int>(std::lround(count));
}

std::vector<int> FlagValue::sizes() const {
  std::vector<int> counts;
  counts.reserve(words_.size());
  for (const std::string& word : words_) counts.push_back(FlagValue(flag_, {word}).size());
  return counts;
}

void FlagValue::refuse(std::string_view expected) const {
  fail<UsageError>("{} takes {}, not '{}'", flag_, expected, fmt::join(words_, " "));
}

Flag::Flag(std::string_view synopsis, std::string_view help, Action apply)
    : synopsis(synopsis), help(help), apply(std::move(apply)), value(synopsis) {
  while (value.starts_with('-')) {
    names.push_back(value.substr(0, value.find_first_of(", ")));
    value.remove_prefix(std::min(value.find_first_not_of(", ", names.back().size()), value.size()));
  }
}

bool FlagGroup::has(std::string_view name) const {
  return std::ranges::any_of(flags, [&](const Flag& flag) { return flag.names.front() == name; });
}

const Flag& find_flag(std::span<const FlagGroup> groups, std::string_view typed) {
  std::vector<const Flag*> matches;
  std::vector<std::string_view> matching_names;
  std::vector<std::string_view> all_names;
  for (const FlagGroup& group : groups) {
    for (const Flag& flag : group.flags) {
      if (std::ranges::count(flag.names, typed) > 0) return flag;
      all_names.insert(all_names.end(), flag.names.begin(), flag.names.end());
      const auto name = std::ranges::find_if(flag.names, [&](auto candidate) { return candidate.starts_with(typed); });
      if (name == flag.names.end() || typed.size() <= 2) continue;
      matches.push_back(&flag);
      matching_names.push_back(*name);
    }
  }
  if (matches.empty()) {
    const auto meant = nearest_word(typed, all_names);
    fail<UsageError>("Unknown flag {:.100}. {}", typed,
                     meant ? fmt::format("Did you mean {}?", *meant) : "--help lists the flags");
  }
  if (matches.size() > 1) fail<UsageError>("{} is ambiguous: it could be {}", typed, fmt::join(matching_names, ", "));
  return *matches.front();
}

std::vector<std::string_view> parse_flags(std::span<const FlagGroup> groups, std::span<const std::string> arguments) {
  std::vector<std::string_view> given;
  for (auto next = arguments.begin(); next != arguments.end();) {
    const std::string_view word = *next++;
    if (!looks_like_flag(word)) fail<UsageError>("'{}' belongs to no flag. --help lists the flags", word);
    const size_t equals = word.find('=');
    const Flag& flag = find_flag(groups, word.substr(0, equals));
    const std::string_view name = flag.names.front();

    std::vector<std::string> words;
    if (equals != std::string_view::npos) {
      if (flag.value.empty()) fail<UsageError>("{} takes no value", name);
      words.emplace_back(word.substr(equals + 1));
    } else if (!flag.value.empty()) {
      while (next != arguments.end() && !looks_like_flag(*next) && (flag.takes_list() || words.empty()))
        words.push_back(*next++);
      if (words.empty()) fail<UsageError>("{} needs a value: {}", name, flag.value);
    }
    if (flag.apply) flag.apply(FlagValue(name, std::move(words)));
    if (std::ranges::count(given, name) == 0) given.push_back(name);
  }
  return given;
}

std::string describe_flags(std::span<const FlagGroup> groups) {
  constexpr size_t kHelpColumn = 36;
  std::string text;
  for (const FlagGroup& group : groups) {
    text += fmt::format("\n{}:\n", group.title);
    for (const Flag& flag : group.flags) {
      std::string line = fmt::format("  {}", flag.synopsis);
      if (!flag.help.empty()) {
        if (line.size() + 2 > kHelpColumn) text += std::exchange(line, "") + '\n';
        line = fmt::format("{:{}}{}", line, kHelpColumn, flag.help);
      }
      text += line + '\n';
    }
  }
  return text;
}

}  // namespace tandem
