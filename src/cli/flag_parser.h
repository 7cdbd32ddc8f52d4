#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace tandem {

// A mistake in the command line itself. The program exits with status 2.
class UsageError : public Error {
 public:
  using Error::Error;
};

// What followed one flag. A conversion that fails throws a UsageError that names the flag.
class FlagValue {
 public:
  FlagValue(std::string_view flag, std::vector<std::string> words) : flag_(flag), words_(std::move(words)) {}

  [[nodiscard]] std::string_view flag() const { return flag_; }
  [[nodiscard]] const std::string& text() const { return words_.front(); }
  [[nodiscard]] const std::vector<std::string>& texts() const { return words_; }
  // Not blank, and with no control character or white space at its ends.
  [[nodiscard]] const std::string& name(std::string_view expected) const;
  // With a leading ~ expanded: the shell leaves it alone in --flag=~/path.
  [[nodiscard]] std::string path() const;
  [[nodiscard]] const std::string& choice(std::initializer_list<std::string_view> choices) const;
  // The text, once it is known to be a JSON object.
  [[nodiscard]] const std::string& json_object() const;
  [[nodiscard]] double number(double min, double max) const;
  [[nodiscard]] int integer(int min, int max = kAnySize) const;
  [[nodiscard]] uint64_t natural() const;
  [[nodiscard]] std::vector<int> integers(int min) const;
  // A positive count with an optional suffix: 16k and 1.5M in powers of ten, 16Ki and 1Mi in powers of two.
  [[nodiscard]] int size() const;
  [[nodiscard]] std::vector<int> sizes() const;

  [[noreturn]] void refuse(std::string_view expected) const;

 private:
  static constexpr int kAnySize = 0x7fffffff;

  std::string_view flag_;
  std::vector<std::string> words_;
};

struct Flag {
  using Action = std::function<void(const FlagValue&)>;

  // As `value`, for a flag that may be a switch or take any values.
  static constexpr std::string_view kAnyValues = "[VALUE...]";

  // The synopsis reads as it does in the help: "--switch", "--main-name, --alias VALUE" or "--list VALUE...".
  // "--stem-*" is a family: all flags that start so and have no entry of their own.
  Flag(std::string_view synopsis, std::string_view help = {}, Action apply = {});

  [[nodiscard]] bool takes_anything() const { return value == kAnyValues; }
  [[nodiscard]] bool takes_list() const { return value.ends_with("...") || takes_anything(); }
  [[nodiscard]] bool is_family() const { return names.front().ends_with('*'); }
  // What messages call it: its main name, or for a family what was typed.
  [[nodiscard]] std::string name_for(std::string_view typed) const;

  std::string_view synopsis;
  std::string_view help;
  Action apply;
  std::vector<std::string_view> names;
  std::string_view value;
};

// How much of a group the help shows.
enum class Listing : uint8_t { kFull, kNames, kNone };

struct FlagGroup {
  std::string_view title;
  std::vector<Flag> flags;
  Listing listing = Listing::kFull;

  [[nodiscard]] bool has(std::string_view name) const;
};

// In this order: by any of its names, by a prefix that only it has among the flags that the help shows, by one that
// only it has among the rest, or by its family. Throws UsageError.
const Flag& find_flag(std::span<const FlagGroup> groups, std::string_view typed);

// Applies the flags by the rules of Python's argparse, since our users bring command lines written for it.
// Returns the main name of each flag that was given, once.
std::vector<std::string> parse_flags(std::span<const FlagGroup> groups, std::span<const std::string> arguments);

std::string describe_flags(std::span<const FlagGroup> groups);

}  // namespace tandem
