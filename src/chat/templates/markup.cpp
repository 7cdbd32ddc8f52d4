#include "chat/templates/markup.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "chat/templates/conversation.h"
#include "chat/templates/python_json.h"

namespace tandem {
namespace {

constexpr CallMarkup dsml(std::string_view name, std::string_view open, std::string_view close) {
  return {.names = name,
          .dialect = CallDialect::kDsml,
          .lead = "\n\n",
          .block_open = open,
          .block_close = close,
          .call_open = "<｜DSML｜invoke name=\"",
          .name_close = "\">\n",
          .call_close = "</｜DSML｜invoke>\n",
          .key_open = "<｜DSML｜parameter name=\"",
          .key_close = "\" string=\"true\">",
          .json_key_close = "\" string=\"false\">",
          .value_close = "</｜DSML｜parameter>"};
}

constexpr std::array kCallMarkups{
    dsml("deepseekv4", "<｜DSML｜tool_calls>\n", "</｜DSML｜tool_calls>"),
    dsml("deepseekv32", "<｜DSML｜function_calls>\n", "</｜DSML｜function_calls>"),
    CallMarkup{.names = "deepseekv41",
               .dialect = CallDialect::kDsml,
               .lead = "\n\n",
               .block_open = "<｜DSML｜ calls>\n",
               .block_close = "</｜DSML｜ calls>",
               .call_open = "<｜DSML｜ invoke name=\"",
               .name_close = "\">\n",
               .call_close = "</｜DSML｜ invoke>\n",
               .key_open = "<｜DSML｜ parameter name=\"",
               .key_close = "\" string=\"true\">",
               .json_key_close = "\" string=\"false\">",
               .value_close = "</｜DSML｜ parameter>"},
    CallMarkup{.names = "deepseekv31",
               .dialect = CallDialect::kDeepseekV3,
               .block_open = "<｜tool▁calls▁begin｜>",
               .block_close = "<｜tool▁calls▁end｜>",
               .call_open = "<｜tool▁call▁begin｜>",
               .name_close = "<｜tool▁sep｜>",
               .call_close = "<｜tool▁call▁end｜>"},
    CallMarkup{.names = "deepseekv3",
               .dialect = CallDialect::kDeepseekV3,
               .block_open = "<｜tool▁calls▁begin｜>",
               .block_close = "<｜tool▁calls▁end｜>",
               .call_open = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
               .name_close = "\n```json\n",
               .call_close = "\n```<｜tool▁call▁end｜>",
               .between_calls = "\n"},
    CallMarkup{.names = "kimi_k2",
               .dialect = CallDialect::kKimi,
               .block_open = "<|tool_calls_section_begin|>",
               .block_close = "<|tool_calls_section_end|>",
               .call_open = "<|tool_call_begin|>",
               .name_close = "<|tool_call_argument_begin|>",
               .call_close = "<|tool_call_end|>",
               .numbers_calls = true},
    CallMarkup{.names = "minimax-m2",
               .dialect = CallDialect::kMinimax,
               .lead = "\n",
               .block_open = "<minimax:tool_call>\n",
               .block_close = "</minimax:tool_call>",
               .call_open = "<invoke name=\"",
               .name_close = "\">\n",
               .call_close = "</invoke>\n",
               .key_open = "<parameter name=\"",
               .key_close = "\">",
               .value_close = "</parameter>"},
    CallMarkup{.names = "glm45 glm glm47",
               .dialect = CallDialect::kGlm,
               .lead = "\n",
               .call_open = "<tool_call>",
               .name_close = "\n",
               .call_close = "</tool_call>",
               .between_calls = "\n",
               .key_open = "<arg_key>",
               .key_close = "</arg_key>\n<arg_value>",
               .value_close = "</arg_value>"},
    CallMarkup{.names = "qwen qwen25 hermes",
               .dialect = CallDialect::kHermes,
               .lead = "\n",
               .call_open = "<tool_call>\n{\"name\": \"",
               .name_close = "\", \"arguments\": ",
               .call_close = "}\n</tool_call>",
               .between_calls = "\n"},
    CallMarkup{.names = "qwen3_coder",
               .dialect = CallDialect::kQwenCoder,
               .lead = "\n",
               .call_open = "<tool_call>\n<function=",
               .name_close = ">\n",
               .call_close = "</function>\n</tool_call>",
               .between_calls = "\n",
               .key_open = "<parameter=",
               .key_close = ">\n",
               .value_close = "\n</parameter>"},
    CallMarkup{.names = "granite",
               .dialect = CallDialect::kGranite,
               .block_open = "<tool_call>[",
               .block_close = "]",
               .call_open = "{\"name\": \"",
               .name_close = "\", \"arguments\": ",
               .call_close = "}",
               .between_calls = ", "},
};

// Granite 3's templates ask for this token before the list of calls. Granite 3.1 mostly writes <tool_call> instead.
constexpr std::string_view kGraniteCallToken = "<|tool_call|>";

constexpr std::array<std::pair<std::string_view, ReasoningMarkup>, 3> kReasoningMarkups{{
    {"deepseek-v3 deepseek-v4 deepseek-v41 kimi_k2", {.trims_newlines = false}},
    {"glm45 glm47 qwen3", {}},
    {"deepseek-r1 qwen3-thinking minimax minimax-append-think", {.always = true}},
}};

bool has(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

bool is_among(std::string_view name, std::string_view names) {
  return !has(name, " ") && has(fmt::format(" {} ", names), fmt::format(" {} ", name));
}

std::string without_spaces(std::string text) {
  std::erase_if(text, [](char c) { return c == ' ' || c == '\n'; });
  return text;
}

bool is_one_token(const Tokenizer* tokenizer, std::string_view text) {
  return tokenizer != nullptr && tokenizer->encode(text, false).size() == 1;
}

// Empty if the format refuses it.
std::string render_a_call(const ChatFormat* format) try {
  return format == nullptr ? "" : format->render(nlohmann::ordered_json::parse(R"({
    "tools": [{"type": "function", "function": {"name": "probe", "description": "PURPOSE",
               "parameters": {"type": "object", "properties": {"key": {"type": "string"}}}}}],
    "chat_template_kwargs": {"thinking": true, "enable_thinking": true},
    "messages": [{"role": "user", "content": "?"},
                 {"role": "assistant", "content": "TEXT", "reasoning_content": "REASONING", "tool_calls": [
                   {"id": "functions.probe:0", "type": "function",
                    "function": {"name": "probe", "arguments": "{\"key\": \"value\"}"}}]},
                 {"role": "tool", "tool_call_id": "functions.probe:0", "content": "!"}]})"));
} catch (const BadRequest&) {
  return "";
}

const CallMarkup* choose_calls(const std::string& sample, const Tokenizer* tokenizer, std::string_view name) {
  if (name == "none") return nullptr;
  const std::string bare = without_spaces(sample);
  std::string known;
  for (const CallMarkup& markup : kCallMarkups) {
    const std::string start =
        fmt::format("{}{}{}probe", markup.block_open, markup.call_open, markup.numbers_calls ? "functions." : "");
    if (name == "auto" ? has(bare, without_spaces(start)) : is_among(name, markup.names)) return &markup;
    known.append(markup.names).append(" ");
  }
  if (name != "auto") fail("--tool-call-parser {:.40} is unknown; leave it out, or use one of {}none", name, known);
  // Granite's templates write no calls, and name the token only in their default system message.
  const bool is_granite =
      has(sample, kGraniteCallToken) || (has(sample, "PURPOSE") && is_one_token(tokenizer, kGraniteCallToken));
  return is_granite ? choose_calls(sample, tokenizer, "granite") : nullptr;
}

std::optional<ReasoningMarkup> choose_reasoning(const std::string& sample, const Tokenizer* tokenizer,
                                                const CallMarkup* calls, std::string_view name) {
  if (name == "none") return std::nullopt;
  if (name == "auto") {
    if (!is_one_token(tokenizer, kReasoningClose) && !has(sample, kReasoningClose)) return std::nullopt;
    return ReasoningMarkup{.trims_newlines = !has(sample, "REASONING</think>TEXT") &&
                                             !(calls != nullptr && calls->names == "deepseekv31")};
  }
  std::string known;
  for (const auto& [names, markup] : kReasoningMarkups) {
    if (is_among(name, names)) return markup;
    known.append(names).append(" ");
  }
  fail("--reasoning-parser {:.40} is unknown; leave it out, or use one of {}none", name, known);
}

std::string write_arguments(const CallMarkup& markup, const nlohmann::ordered_json& arguments) {
  if (markup.key_open.empty()) return python_json(arguments);
  std::string text;
  for (const auto& [key, value] : arguments.items()) {
    const bool plain = value.is_string() || markup.json_key_close.empty();
    text += fmt::format("{}{}{}{}{}\n", markup.key_open, key, plain ? markup.key_close : markup.json_key_close,
                        value.is_string() ? value.get<std::string>() : python_json(value), markup.value_close);
  }
  return text;
}

}  // namespace

std::string_view CallMarkup::trigger() const {
  const std::string_view first = block_open.empty() ? call_open : block_open;
  return first.substr(0, first.find('>') + 1);
}

std::vector<int32_t> Markup::tokens(const Tokenizer& tokenizer) const {
  std::string markers = reasoning ? fmt::format("{}{}", kReasoningOpen, kReasoningClose) : "";
  if (calls != nullptr) {
    markers += fmt::format("{}{}{}{}{}{}{}{}", calls->block_open, calls->block_close, calls->call_open,
                           calls->name_close, calls->call_close, calls->key_open, calls->key_close, calls->value_close);
    if (calls->dialect == CallDialect::kGranite) markers += kGraniteCallToken;
  }
  std::vector<int32_t> special = tokenizer.encode(markers, false);
  std::erase_if(special, [&](int32_t token) { return !tokenizer.is_special(token); });
  return special;
}

std::span<const CallMarkup> call_markups() { return kCallMarkups; }

std::string write_calls(const CallMarkup& markup, const nlohmann::ordered_json& tool_calls, int first_number) {
  std::string text;
  for (const auto& call : tool_calls) {
    std::string name = text_member(member(call, "function"), "name");
    if (markup.numbers_calls) name = fmt::format("functions.{}:{}", name, first_number++);
    text += fmt::format("{}{}{}{}{}{}", text.empty() ? markup.block_open : markup.between_calls, markup.call_open, name,
                        markup.name_close,
                        write_arguments(markup, parse_arguments(call).value_or(nlohmann::ordered_json::object())),
                        markup.call_close);
  }
  return text.empty() ? text : text.append(markup.block_close);
}

Markup choose_markup(const ChatFormat* format, const Tokenizer* tokenizer, std::string_view reasoning_parser,
                     std::string_view call_parser) {
  const std::string sample = render_a_call(format);
  const CallMarkup* calls = choose_calls(sample, tokenizer, call_parser);
  return {choose_reasoning(sample, tokenizer, calls, reasoning_parser), calls,
          calls != nullptr && !sample.empty() && !has(sample, "PURPOSE")};
}

}  // namespace tandem
