#include "cli/config_file.h"

#include <yaml-cpp/emitfromevents.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <optional>
#include <sstream>

#include "checkpoint/file.h"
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

// Python's reader takes 16_384 for a number.
std::string word_of(const YAML::Node& scalar, const Flag& flag) {
  if (!scalar.IsScalar()) fail<UsageError>("{} takes {}, and nothing nested", flag.names.front(), flag.value);
  std::string word = scalar.Scalar();
  if (word.find('\0') != std::string::npos) fail<UsageError>("the value of {} holds a zero byte", flag.names.front());
  const bool unquoted = scalar.Tag() == "?";
  if (unquoted && !word.starts_with('_') && word.find_first_not_of("0123456789_") == std::string::npos)
    std::erase(word, '_');
  return word;
}

// Nothing where the flag is as good as left out.
std::optional<std::vector<std::string>> words_of(const YAML::Node& value, const Flag& flag) {
  const std::string_view name = flag.names.front();
  // Most likely a template's unset variable, which would leave the server open.
  if (value.IsNull() && name == "--api-key") fail<UsageError>("--api-key is empty; give a key, or drop the line");
  if (value.IsNull() || (value.IsSequence() && value.size() == 0)) return std::nullopt;
  std::vector<std::string> words;
  if (flag.value.empty()) {
    bool on = false;
    if (!YAML::convert<bool>::decode(value, on)) fail<UsageError>("{} takes true or false", name);
    if (!on) return std::nullopt;
  } else if (flag.value == "JSON" && value.IsMap()) {
    words.push_back(yaml_to_json(value));
  } else if (value.IsSequence()) {
    if (value.size() > 1 && !flag.takes_list()) fail<UsageError>("{} takes one value, not a list", name);
    for (const YAML::Node& item : value) words.push_back(word_of(item, flag));
  } else {
    words.push_back(word_of(value, flag));
  }
  return words;
}

const Flag& flag_of(std::span<const FlagGroup> groups, const YAML::Node& key) {
  std::string name = key.IsScalar() ? key.Scalar() : "";
  std::ranges::replace(name, '_', '-');
  const Flag& flag = find_flag(groups, name.starts_with("--") ? name : "--" + name);
  if (flag.names.front() == "--config") fail<UsageError>("a config file cannot name another");
  return flag;
}

}  // namespace

std::vector<std::string_view> apply_config_file(std::span<const FlagGroup> groups, const std::filesystem::path& file) {
  std::string text = read_small_file(file, kMaxFileBytes);
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');  // the parser wants one
  std::vector<std::string_view> given;
  int line = 0;
  try {
    const YAML::Node root = YAML::Load(text);
    if (!root.IsNull() && !root.IsMap()) fail<UsageError>("write one flag on each line, like port: 30000");
    if (has_second_document(text)) fail<UsageError>("a second document follows this one; keep only one");
    for (const auto& entry : root) {
      line = entry.first.Mark().line;
      const Flag& flag = flag_of(groups, entry.first);
      if (std::ranges::count(given, flag.names.front()) > 0)
        fail<UsageError>("{} is given twice; keep one", flag.names.front());
      auto words = words_of(entry.second, flag);
      if (!words) continue;
      if (flag.apply) flag.apply(FlagValue(flag.names.front(), std::move(*words)));
      given.push_back(flag.names.front());
    }
  } catch (const YAML::Exception& error) {
    fail<UsageError>("{}, line {}: this is not YAML ({:.100}); mend it", file.string(), error.mark.line + 1, error.msg);
  } catch (const UsageError& error) {
    fail<UsageError>("{}, line {}: {:.400}", file.string(), line + 1, error.what());
  }
  return given;
}

}  // namespace tandem
