#include "cli/yaml_to_json.h"

#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "cli/flag_parser.h"

namespace tandem {
namespace {

using OrderedJson = nlohmann::ordered_json;

OrderedJson json_of_scalar(const YAML::Node& scalar) {
  const std::string& text = scalar.Scalar();
  if (scalar.Tag() != "?") return text;  // quoted
  if (bool flag = false; text.size() > 1 && YAML::convert<bool>::decode(scalar, flag)) return flag;
  std::string digits = text.substr(text.starts_with('+') ? 1 : 0);
  if (!digits.starts_with('_')) std::erase(digits, '_');
  if (digits.starts_with('.')) digits.insert(0, "0");
  const OrderedJson number = OrderedJson::parse(digits, nullptr, /*allow_exceptions=*/false);
  return number.is_number() ? number : OrderedJson(text);
}

class JsonFromYaml {
 public:
  OrderedJson convert(const YAML::Node& node, int depth) {
    bytes_ += 8 + node.Scalar().size();
    if (depth > kMaxDepth || bytes_ > kMaxBytes) fail<UsageError>("this mapping is too large or too deep; shorten it");
    if (node.IsScalar()) return json_of_scalar(node);
    if (node.IsNull()) return nullptr;
    OrderedJson value = node.IsMap() ? OrderedJson::object() : OrderedJson::array();
    for (const auto& entry : node) {
      if (!node.IsMap()) {
        value.push_back(convert(entry, depth + 1));
        continue;
      }
      const std::string& key = entry.first.Scalar();
      if (!entry.first.IsScalar() || key == "<<")
        fail<UsageError>("a key in this mapping is no plain name; write it out");
      if (value.contains(key)) fail<UsageError>("{:.100} is given twice in this mapping; keep one", key);
      bytes_ += key.size();
      value[key] = convert(entry.second, depth + 1);
    }
    return value;
  }

 private:
  static constexpr int kMaxDepth = 32;
  static constexpr size_t kMaxBytes = 256 << 10;

  size_t bytes_ = 0;
};

}  // namespace

std::string yaml_to_json(const YAML::Node& node) {
  try {
    return JsonFromYaml().convert(node, 0).dump();
  } catch (const OrderedJson::type_error&) {
    fail<UsageError>("this mapping is not UTF-8; save the file as that");
  }
}

}  // namespace tandem
