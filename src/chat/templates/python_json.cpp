#include "chat/templates/python_json.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>

#include "chat/templates/python_text.h"
#include "chat/templates/quote_mark.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;

void append_json_string(std::string_view text, std::string& json) {
  json += '"';
  for (size_t at = 0; at <= text.size();) {
    const size_t end = std::min(text.find(kQuoteMark, at), text.size());
    const std::string piece =
        Json(text.substr(at, end - at)).dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
    json.append(piece, 1, piece.size() - 2).push_back(end == text.size() ? '"' : kQuoteMark);
    at = end + 1;
  }
}

void append_json(const Json& value, std::string& json) {
  if (value.is_string()) {
    append_json_string(value.get_ref<const std::string&>(), json);
  } else if (!value.is_structured()) {
    json += value.is_number_float() ? python_float(value.get<double>()) : value.dump();
  } else {
    json += value.is_object() ? '{' : '[';
    const char* separator = "";
    for (const auto& [key, inner] : value.items()) {
      json += std::exchange(separator, ", ");
      if (value.is_object()) {
        append_json_string(key, json);
        json += ": ";
      }
      append_json(inner, json);
    }
    json += value.is_object() ? '}' : ']';
  }
}

}  // namespace

std::string python_json(const Json& value) {
  std::string json;
  append_json(value, json);
  return json;
}

}  // namespace tandem
