#include "server/protocols/chat.h"

#include <algorithm>

#include "base/entropy.h"
#include "base/error.h"
#include "chat/grammar/answer_grammar.h"
#include "chat/templates/conversation.h"
#include "chat/templates/prompt.h"
#include "server/protocols/form.h"

namespace tandem::server {
namespace {

// From {"type": "function", "function": {"name": ...}}, or the same for a custom tool.
std::string read_declared_name(const Field& reference, const std::set<std::string>& declared) {
  const Field name = reference[reference["custom"] ? "custom" : "function"]["name"];
  if (!name) reference.refuse("must name a function");
  if (!declared.contains(std::string(name.text())))
    reference.refuse(fmt::format("asks for '{:.100}', a tool that is not among the tools", name.text()));
  return std::string(name.text());
}

// With "none" the tools leave the request.
ToolChoice read_tool_choice(Json& chat) {
  const Field choice = Field(chat)["tool_choice"];
  if (choice.is_unset()) return {};
  if (choice.is_text()) {
    if (choice.text() == "required") return {.forced = true};
    if (choice.text() != "auto" && choice.text() != "none") choice.refuse("must be auto, none, required or a function");
    if (choice.text() == "none") chat["tools"] = nullptr;
    return {};
  }
  std::set<std::string> declared;
  for (const Json& tool : member(chat, "tools")) declared.insert(text_member(member(tool, "function"), "name"));
  if (choice["type"].text() != "allowed_tools")
    return {.forced = true, .single = true, .allowed = {{read_declared_name(choice, declared)}}};

  // The other tools stay in the prompt, so that its prefix stays cached.
  const Field subset = choice["allowed_tools"] ? choice["allowed_tools"] : choice;
  const std::string_view mode = subset["mode"].text("auto");
  if (mode != "auto" && mode != "required") subset["mode"].refuse("must be auto or required");
  ToolChoice limited{.forced = mode == "required", .allowed = std::set<std::string>()};
  for (const Field& tool : subset["tools"].items()) limited.allowed->insert(read_declared_name(tool, declared));
  if (limited.allowed->empty() && !limited.forced) {
    chat["tools"] = nullptr;
    return {};
  }
  return limited;
}

// Each client has its own switch: the chat template's two, DeepSeek's and Anthropic's, Qwen's, and OpenRouter's.
std::optional<bool> read_thinking_switch(const Field& body, const Field& options) {
  for (const Field& flag : {options["thinking"], options["enable_thinking"], body["enable_thinking"]}) {
    if (flag) return flag.flag(false);
  }
  const Field thinking = body["thinking"];
  if (thinking.is_object()) {
    const std::string_view type = thinking["type"].text("enabled");
    if (type != "enabled" && type != "adaptive" && type != "disabled")
      thinking["type"].refuse("must be enabled, adaptive or disabled");
    return type != "disabled";
  }
  if (thinking) return thinking.flag(false);
  if (const Field enabled = body["reasoning"]["enabled"]) return enabled.flag(false);
  return std::nullopt;
}

// Leaves in chat_template_kwargs the server's defaults, the request's own options, and one decision on thinking under
// both of the names that families read. An effort implies thinking, unless the protocol has its own default.
void settle_template_options(Json& chat, const ServedModel& model, std::optional<bool> fallback) {
  const Field body(chat);
  const Field own = body["chat_template_kwargs"];
  const Json nothing;
  const Field defaults(model.template_kwargs ? *model.template_kwargs : nothing, "--default-chat-template-kwargs");
  std::string effort(body["reasoning_effort"].text(body["reasoning"]["effort"].text(own["reasoning_effort"].text())));
  std::optional<bool> thinking = read_thinking_switch(body, own);
  if (!thinking && !effort.empty() && (!fallback || effort == "none")) thinking = effort != "none";
  if (!thinking) thinking = read_thinking_switch(Field(nothing), defaults);
  if (!thinking && defaults["reasoning_effort"]) thinking = defaults["reasoning_effort"].text() != "none";
  if (!thinking) thinking = fallback;

  Json& options = chat["chat_template_kwargs"];
  for (const auto& [key, value] : defaults.members()) {
    if (member(options, std::string(key).c_str()).is_null()) options[std::string(key)] = value.json();
  }
  if (thinking) options.update({{"thinking", *thinking}, {"enable_thinking", *thinking}});
  if (!effort.empty()) chat["reasoning_effort"] = std::move(effort);
}

Prompt prompt_for(Json& chat, const ServedModel& model, size_t announced_tools) {
  if (announced_tools == 0) return build_prompt(*model.chat_format, *model.tokenizer, model.markup, chat);
  Json all = chat["tools"];
  chat["tools"].get_ref<Json::array_t&>().resize(all.size() - announced_tools);
  Prompt prompt = build_prompt(*model.chat_format, *model.tokenizer, model.markup, chat);
  chat["tools"] = std::move(all);
  return prompt;
}

// Encrypted content, and base64 pictures and files.
void drop_opaque_data(Json& value) {
  if (!value.is_structured()) return;
  if (value.is_object()) {
    for (const char* key : {"encrypted_content", "encrypted_index"}) value.erase(key);
    if (member(value, "type") == "base64") value.erase("data");
    if (member(value, "type") == "image_generation_call") value.erase("result");
  }
  for (Json& inner : value) drop_opaque_data(inner);
}

}  // namespace

Completion read_conversation(Json& chat, const ServedModel& model, const ChatExtras& extras) {
  const Field body(chat);
  const Tokenizer& tokenizer = model.require_tokenizer();
  if (!model.chat_format) {
    fail<BadRequest>("This model has no chat template. Use /v1/completions, or start with --chat-template");
  }
  refuse_unsupported(body, model);
  const ToolChoice choice = read_tool_choice(chat);
  settle_template_options(chat, model, extras.thinks);

  SamplingParams defaults = model.chat_defaults;
  defaults.max_new_tokens = kUntilContextEnds;
  Completion completion = default_completion(model, defaults);
  Markup markup = model.markup;
  const bool has_tools = !body["tools"].is_unset();
  // Calls that cannot be parsed are marked with special tokens, which the client then needs to see.
  if (has_tools && markup.calls == nullptr) completion.output.skip_special_tokens = false;
  read_sampling(body, completion);
  completion.request.cache_salt = read_cache_salt(body["cache_salt"], body["extra_key"]);
  Prompt prompt = prompt_for(chat, model, has_tools ? extras.announced_tools : 0);
  completion.request.prompt = std::move(prompt.tokens);

  if (!has_tools) markup.calls = nullptr;
  if (body["continue_final_message"].flag(false) && !prompt.text.ends_with(kReasoningOpen)) markup.reasoning.reset();
  const ReasoningStart start = reasoning_start(prompt.text, markup.reasoning);
  if (auto form = shape_answer(chat, choice, markup.calls, read_form(body))) {
    completion.grammar = {answer_grammar::after_reasoning(markup.reasoning, start, std::move(form->format)),
                          form->exact};
  }
  completion.output.kept_tokens = markup.tokens(tokenizer);
  completion.output.reasoning = markup.reasoning;
  completion.output.reasoning_start = start;
  completion.parser.emplace(
      AnswerParser::Options{.reasoning = body["separate_reasoning"].flag(true) ? markup.reasoning : std::nullopt,
                            .start = start,
                            .calls = markup.calls,
                            .types = std::make_shared<ToolTypes>(member(chat, "tools")),
                            .constrained = completion.grammar.has_value()});
  return completion;
}

void check_template_kwargs(const ServedModel& model) try {
  if (!model.template_kwargs || !model.chat_format || !model.tokenizer) return;
  Json chat = parse_object(R"({"messages": [{"role": "user", "content": "Hello"}]})");
  read_conversation(chat, model);
} catch (const BadRequest& error) {
  fail("no chat works with these --default-chat-template-kwargs: {}. Correct them", error.what());
}

Json common_chat_fields(const Field& body, const ServedModel& model) {
  refuse_unsupported(body, model);
  if (body["n"].integer(1) != 1) body["n"].refuse("must be 1 on this route");
  if (!body["logprobs"].is_unset() || body["top_logprobs"].integer(0) != 0)
    fail<BadRequest>("logprobs and top_logprobs are not supported on this route. Use /v1/chat/completions");
  Json chat = Json::object();
  for (const char* key : {"temperature",
                          "top_p",
                          "top_k",
                          "min_p",
                          "frequency_penalty",
                          "presence_penalty",
                          "repetition_penalty",
                          "seed",
                          "logit_bias",
                          "stop",
                          "stop_token_ids",
                          "ignore_eos",
                          "no_stop_trim",
                          "skip_special_tokens",
                          "min_tokens",
                          "response_format",
                          "json_schema",
                          "regex",
                          "ebnf",
                          "parallel_tool_calls",
                          "chat_template_kwargs",
                          "thinking",
                          "enable_thinking",
                          "reasoning",
                          "reasoning_effort",
                          "cache_salt",
                          "extra_key"}) {
    if (body[key]) chat[key] = body[key].json();
  }
  return chat;
}

Json text_part(std::string_view text) { return {{"type", "text"}, {"text", text}}; }

Json history_call(std::string_view id, std::string_view name, Json arguments) {
  return {{"id", id}, {"type", "function"}, {"function", {{"name", name}, {"arguments", std::move(arguments)}}}};
}

std::string hosted_tool_record(const Field& item) {
  Json record = item.json();
  drop_opaque_data(record);
  return dump_json(record);
}

bool ends_with_calls(const Sequence& sequence) {
  if (!sequence.ending || !sequence.parser || !std::holds_alternative<int32_t>(*sequence.ending)) return false;
  return std::ranges::count(sequence.parser->answer(), AnswerPart::kComplete, &AnswerPart::state) > 0;
}

std::string new_item_id(std::string_view prefix) {
  return fmt::format("{}_{:016x}{:08x}", prefix, random_bits(), random_bits() >> 32);
}

std::vector<AnswerReader::News> AnswerReader::read(const Sequence& sequence) {
  const Answer& answer = sequence.parser->answer();
  std::vector<News> news;
  for (; part_ < answer.size(); ++part_, bytes_.reset()) {
    const AnswerPart& part = answer[part_];
    const bool ends = part_ + 1 < answer.size() || sequence.ending || part.state != AnswerPart::kOpen;
    const std::string_view text = std::string_view(part.text).substr(bytes_.value_or(0));
    if (!bytes_ || !text.empty() || ends) news.push_back({part_, part, !bytes_, text, ends});
    bytes_ = part.text.size();
    if (!ends) break;
  }
  return news;
}

}  // namespace tandem::server
