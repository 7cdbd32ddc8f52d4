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

#include "base/strings.h"
#include "cli/suggestion.h"

namespace tandem {
namespace {

bool is_tidy(const std::string& text) {
  const auto is_control = [](unsigned char c) { return c < ' ' || c == 0x7f; };
  return !text.empty() && text == trimmed(text) && std::ranges::none_of(text, is_control);
}

bool is_digit(char c) { return c >= '0' && c <= '9'; }

// As in Python, an underscore may stand between two digits.
template <class Number>
std::optional<Number> to_number(std::string_view text) {
  std::string plain;
  for (size_t i = 0; i < text.size(); ++i) {
    const bool between_digits = i > 0 && i + 1 < text.size() && is_digit(text[i - 1]) && is_digit(text[i + 1]);
    if (text[i] != '_' || !between_digits) plain += text[i];
  }
  Number number{};
  const auto [end, error] = std::from_chars(plain.data(), plain.data() + plain.size(), number);
  if (error != std::errc() || end != plain.data() + plain.size()) return std::nullopt;
  return number;
}

bool looks_like_flag(std::string_view word) {
  const bool has_space = word.substr(0, word.find('=')).find(' ') != std::string_view::npos;
  return word.size() > 1 && word.starts_with('-') && !has_space && !to_number<double>(word);
}

// Null if no name in the groups that are listed, or in those that are not, starts with `typed`.
const Flag* find_by_prefix(std::span<const FlagGroup> groups, std::string_view typed, bool listed) {
  constexpr size_t kMostShown = 12;
  const Flag* found = nullptr;
  std::vector<std::string_view> candidates;
  for (const FlagGroup& group : groups) {
    if ((group.listing != Listing::kNone) != listed || typed.size() <= 2) continue;
    for (const Flag& flag : group.flags) {
      const auto name = std::ranges::find_if(flag.names, [&](auto candidate) { return candidate.starts_with(typed); });
      if (name == flag.names.end() || flag.is_family()) continue;
      found = &flag;
      candidates.push_back(*name);
    }
  }
  if (candidates.size() > 1) {
    fail<UsageError>("{} is ambiguous: it could be {}{}", typed,
                     fmt::join(std::span(candidates).first(std::min(candidates.size(), kMostShown)), ", "),
                     candidates.size() > kMostShown ? " or others" : "");
  }
  return found;
}

template <class Predicate>
const Flag* find_by_name(std::span<const FlagGroup> groups, Predicate fits) {
  for (const FlagGroup& group : groups) {
    for (const Flag& flag : group.flags) {
      if (std::ranges::any_of(flag.names, fits)) return &flag;
    }
  }
  return nullptr;
}

std::string describe_each(const FlagGroup& group) {
  constexpr size_t kHelpColumn = 36;
  std::string text;
  for (const Flag& flag : group.flags) {
    std::string line = fmt::format("  {}", flag.synopsis);
    if (line.size() + 2 > kHelpColumn) text += std::exchange(line, "") + '\n';
    text += fmt::format("{:{}}{}\n", line, kHelpColumn, flag.help);
  }
  return text;
}

std::string list_names(const FlagGroup& group) {
  constexpr size_t kWidth = 110;
  std::vector<std::string_view> names;
  names.reserve(group.flags.size());
  for (const Flag& flag : group.flags) names.push_back(flag.names.front());
  std::ranges::sort(names);
  std::string text;
  std::string line;
  for (const std::string_view name : names) {
    if (line.size() + name.size() > kWidth) text += std::exchange(line, "") + '\n';
    line.append("  ").append(name);
  }
  return text + line + '\n';
}

}  // namespace

const std::string& FlagValue::name(std::string_view expected) const {
  if (!is_tidy(text())) refuse(expected);
  return text();
}

std::string FlagValue::path() const {
  if (trimmed(text()).empty()) refuse("a path");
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
  fail<UsageError>("{} takes {}, not '{:.200}'", flag_, expected, fmt::to_string(fmt::join(words_, " ")));
}

Flag::Flag(std::string_view synopsis, std::string_view help, Action apply)
    : synopsis(synopsis), help(help), apply(std::move(apply)), value(synopsis) {
  while (value.starts_with('-')) {
    names.push_back(value.substr(0, value.find_first_of(", ")));
    value.remove_prefix(std::min(value.find_first_not_of(", ", names.back().size()), value.size()));
  }
}

std::string Flag::name_for(std::string_view typed) const { return std::string(is_family() ? typed : names.front()); }

bool FlagGroup::has(std::string_view name) const {
  return std::ranges::any_of(flags, [&](const Flag& flag) { return flag.names.front() == name; });
}

const Flag& find_flag(std::span<const FlagGroup> groups, std::string_view typed) {
  const auto is_its_family = [&](std::string_view name) {
    return name.ends_with('*') && typed.starts_with(name.substr(0, name.size() - 1));
  };
  const Flag* flag = find_by_name(groups, [&](std::string_view name) { return name == typed; });
  if (flag == nullptr) flag = find_by_prefix(groups, typed, /*listed=*/true);
  if (flag == nullptr) flag = find_by_prefix(groups, typed, /*listed=*/false);
  if (flag == nullptr) flag = find_by_name(groups, is_its_family);
  if (flag != nullptr) return *flag;

  std::vector<std::string_view> names;
  for (const FlagGroup& group : groups) {
    for (const Flag& known : group.flags) {
      if (!known.is_family()) names.insert(names.end(), known.names.begin(), known.names.end());
    }
  }
  const auto meant = nearest_word(typed, names);
  fail<UsageError>("Unknown flag {:.100}. {}", typed,
                   meant ? fmt::format("Did you mean {}?", *meant) : "Drop it; --help lists the flags");
}

std::vector<std::string> parse_flags(std::span<const FlagGroup> groups, std::span<const std::string> arguments) {
  std::vector<std::string> given;
  for (auto next = arguments.begin(); next != arguments.end();) {
    const std::string_view word = *next++;
    if (!looks_like_flag(word)) fail<UsageError>("'{}' belongs to no flag. --help lists the flags", word);
    const size_t equals = word.find('=');
    const Flag& flag = find_flag(groups, word.substr(0, equals));
    const std::string name = flag.name_for(word.substr(0, equals));

    std::vector<std::string> words;
    if (equals != std::string_view::npos) {
      if (flag.value.empty()) fail<UsageError>("{} takes no value", name);
      words.emplace_back(word.substr(equals + 1));
    } else if (!flag.value.empty()) {
      while (next != arguments.end() && !looks_like_flag(*next) && (flag.takes_list() || words.empty()))
        words.push_back(*next++);
      if (words.empty() && !flag.takes_anything()) fail<UsageError>("{} needs a value: {}", name, flag.value);
    }
    if (flag.apply) flag.apply(FlagValue(name, std::move(words)));
    if (std::ranges::count(given, name) == 0) given.push_back(name);
  }
  return given;
}

std::string describe_flags(std::span<const FlagGroup> groups) {
  std::string text;
  for (const FlagGroup& group : groups) {
    if (group.listing == Listing::kNone) continue;
    text += fmt::format("\n{}:\n{}", group.title,
                        group.listing == Listing::kFull ? describe_each(group) : list_names(group));
  }
  return text;
}

}  // namespace tandem
