#include "cli/config_file.h"

#include <yaml-cpp/emitfromevents.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <optional>
#include <sstream>

#include "base/file.h"
#include "base/strings.h"
#include "cli/yaml_to_json.h"

namespace tandem {
namespace {

constexpr uint64_t kMaxFileBytes = 64 << 10;

// YAML::Load() would skip a second one without a word.
bool has_second_document(const std::string& text) {
  std::istringstream stream(text);
  YAML::Parser parser(stream);
  YAML::Emitter unused;
  YAML::EmitFromEvents events(unused);
  return parser.HandleNextDocument(events) && parser.HandleNextDocument(events);
}

// An empty value for one of these is most likely a template's unset variable, and the default is not what was meant.
bool guards_access(std::string_view name) {
  return name == "--api-key" || name == "--host" || name == "--allowed-origins" || name == "--allowed-hosts";
}

// What YAML 1.1 reads as a boolean, unless it is marked as text.
std::optional<bool> boolean_in(const YAML::Node& node) {
  bool value = false;
  const bool is_text = node.Tag() == "!" || node.Tag().ends_with(":str");
  if (is_text || node.Scalar().size() < 2 || !YAML::convert<bool>::decode(node, value)) return std::nullopt;
  return value;
}

// The scalar as it is written: it is for the flag to say whether 1_000 or 0x10 is a number.
std::string word_of(const YAML::Node& scalar, const Flag& flag, std::string_view name) {
  if (!scalar.IsScalar()) fail<UsageError>("{} takes {}, and nothing nested or empty", name, flag.value);
  const std::string& word = scalar.Scalar();
  if (word.find('\0') != std::string::npos) fail<UsageError>("the value of {} holds a zero byte", name);
  const std::string lower = lower_case(word);
  if (boolean_in(scalar) && (guards_access(name) || lower == "true" || lower == "false")) {
    fail<UsageError>("{} takes {}, and is no switch; drop the line, or put {} in quotes if you mean that word", name,
                     flag.value, word);
  }
  return word;
}

// Nothing where the flag is as good as left out.
std::optional<std::vector<std::string>> words_of(const YAML::Node& value, const Flag& flag, std::string_view name) {
  if (value.IsNull() || (value.IsSequence() && value.size() == 0)) {
    if (guards_access(name)) fail<UsageError>("{} is empty; give {}, or drop the line", name, flag.value);
    if (value.IsNull() || flag.takes_list()) return std::nullopt;
  }
  std::vector<std::string> words;
  if (flag.takes_anything()) {
    if (!boolean_in(value).value_or(true)) return std::nullopt;
  } else if (flag.value.empty()) {
    bool on = false;
    if (!YAML::convert<bool>::decode(value, on)) fail<UsageError>("{} takes true or false", name);
    if (!on) return std::nullopt;
  } else if (flag.value == "JSON" && value.IsMap()) {
    words.push_back(yaml_to_json(value));
  } else if (value.IsSequence()) {
    if (!flag.takes_list()) fail<UsageError>("{} takes one value, not a list", name);
    for (const YAML::Node& item : value) words.push_back(word_of(item, flag, name));
  } else {
    words.push_back(word_of(value, flag, name));
  }
  return words;
}

std::string spelled_as_flag(const YAML::Node& key) {
  std::string name = key.IsScalar() ? key.Scalar() : "";
  std::ranges::replace(name, '_', '-');
  return name.starts_with("--") ? name : "--" + name;
}

}  // namespace

std::vector<std::string> apply_config_file(std::span<const FlagGroup> groups, const std::filesystem::path& file) {
  std::string text = read_small_file(file, kMaxFileBytes);
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');  // the parser wants one
  std::vector<std::string> given;
  int line = 0;
  try {
    const YAML::Node root = YAML::Load(text);
    if (!root.IsNull() && !root.IsMap()) fail<UsageError>("write one flag on each line, like port: 30000");
    if (has_second_document(text)) fail<UsageError>("a second document follows this one; keep only one");
    for (const auto& entry : root) {
      line = entry.first.Mark().line;
      const std::string typed = spelled_as_flag(entry.first);
      const Flag& flag = find_flag(groups, typed);
      const std::string name = flag.name_for(typed);
      if (name == "--config") fail<UsageError>("a config file cannot name another");
      if (std::ranges::count(given, name) > 0) fail<UsageError>("{} is given twice; keep one", name);
      auto words = words_of(entry.second, flag, name);
      if (!words) continue;
      if (flag.apply) flag.apply(FlagValue(name, std::move(*words)));
      given.push_back(name);
    }
  } catch (const YAML::Exception& error) {
    fail<UsageError>("{}, line {}: this is not YAML ({:.100}); mend it", file.string(), error.mark.line + 1, error.msg);
  } catch (const UsageError& error) {
    fail<UsageError>("{}, line {}: {:.400}", file.string(), line + 1, error.what());
  }
  return given;
}

}  // namespace tandem
