#include "chat/templates/jinja.h"

#include <jinja/lexer.h>
#include <jinja/parser.h>
#include <jinja/runtime.h>

#include <algorithm>
#include <limits>
#include <memory>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "chat/templates/python_text.h"
#include "chat/templates/quote_mark.h"
#include "tokenizer/utf8.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;

// A number that the engine would print with the wrong digits.
class SpelledNumber : public jinja::value_float_t {
 public:
  SpelledNumber(double value, std::string spelling) : value_float_t(value), spelling_(std::move(spelling)) {}
  [[nodiscard]] jinja::string as_string() const override { return spelling_; }

 private:
  std::string spelling_;
};

// Moves the strings out.
jinja::value to_value(Json& json) {
  if (json.is_string()) {
    auto text = jinja::mk_val<jinja::value_string>();
    text->val_str.parts.push_back({.val = std::move(json.get_ref<std::string&>())});
    return text;
  }
  if (json.is_boolean()) return jinja::mk_val<jinja::value_bool>(json.get<bool>());
  if (json.is_number_float())
    return std::make_shared<SpelledNumber>(json.get<double>(), python_float(json.get<double>()));
  if (json.is_number_unsigned() && json.get<uint64_t>() > std::numeric_limits<int64_t>::max()) {
    return std::make_shared<SpelledNumber>(json.get<double>(), std::to_string(json.get<uint64_t>()));
  }
  if (json.is_number()) return jinja::mk_val<jinja::value_int>(json.get<int64_t>());
  if (json.is_array()) {
    auto array = jinja::mk_val<jinja::value_array>();
    for (Json& item : json) array->push_back(to_value(item));
    return array;
  }
  if (json.is_object()) {
    auto object = jinja::mk_val<jinja::value_object>();
    for (const auto& [key, item] : json.items()) object->insert(key, to_value(item));
    return object;
  }
  return jinja::mk_val<jinja::value_none>();
}

// The engine's messages run over several lines, and may quote the source up to the middle of a character.
std::string one_line(std::string message) {
  constexpr size_t kMaxBytes = 500;
  if (message.ends_with(" ^")) message.pop_back();
  message.resize(std::min(message.size(), kMaxBytes));
  std::ranges::replace(message, '\n', ' ');
  std::erase(message, kQuoteMark);
  return std::string(python_lstrip(python_rstrip(utf8::take_text(message, /*more_may_follow=*/false))));
}

jinja::value_array execute(const jinja::program& program, Json variables) {
  jinja::context context;
  for (const auto& [name, value] : variables.items()) context.set_val(name, to_value(value));
  variables = nullptr;
  return jinja::runtime(context).execute(program);
}

std::string render(const jinja::program& program, Json variables) {
  try {
    auto output = jinja::mk_val<jinja::value_string>();
    jinja::gather_string_parts_recursive(execute(program, std::move(variables)), output);
    std::string text;
    text.reserve(output->val_str.length());
    for (const jinja::string_part& part : output->val_str.parts) text += part.val;
    return text;
  } catch (const std::exception& error) {
    constexpr std::string_view kRaised = "Jinja Exception: ";
    const std::string message = error.what();
    if (const size_t raised = message.find(kRaised); raised != std::string::npos) {
      fail<BadRequest>("the chat template refuses this request: {}", one_line(message.substr(raised + kRaised.size())));
    }
    fail<BadRequest>("the chat template cannot render this request: {}", one_line(message));
  }
}

}  // namespace

JinjaTemplate compile_jinja(const std::string& source) {
  if (!utf8::is_valid(source)) fail("it is not valid UTF-8");
  std::shared_ptr<const jinja::program> program;
  try {
    program = std::make_shared<jinja::program>(jinja::parse_from_tokens(jinja::lexer().tokenize(source)));
  } catch (const std::exception& error) {
    fail("it does not parse: {}", one_line(error.what()));
  }
  return [program](Json variables) { return render(*program, std::move(variables)); };
}

}  // namespace tandem
