#include "server/chat.h"

#include <algorithm>

#include "base/entropy.h"
#include "base/error.h"
#include "server/form.h"
#include "text/answer_grammar.h"
#include "text/conversation.h"
#include "text/history.h"

namespace tandem::server {
namespace {

// With "none" the tools leave the request.
ToolChoice read_tool_choice(Json& chat) {
  const Field choice = Field(chat)["tool_choice"];
  if (choice.is_unset()) return {};
  if (!choice.is_text()) {
    if (!choice["function"]["name"]) choice.refuse("must name a function");
    return {.forced = true, .single = true, .allowed = {{std::string(choice["function"]["name"].text())}}};
  }
  if (choice.text() == "required") return {.forced = true};
  if (choice.text() != "auto" && choice.text() != "none") choice.refuse("must be auto, none, required or a function");
  if (choice.text() == "none") chat["tools"] = nullptr;
  return {};
}

// Each family reads one of the two switches, and an effort implies thinking.
void settle_thinking(Json& chat) {
  const Field body(chat);
  const Field options = body["chat_template_kwargs"];
  const std::string_view effort = body["reasoning_effort"].text(options["reasoning_effort"].text());
  if (!options["thinking"] && !options["enable_thinking"] && effort.empty()) return;
  const bool thinking = options["thinking"].flag(options["enable_thinking"].flag(effort != "none"));
  chat["chat_template_kwargs"].update({{"thinking", thinking}, {"enable_thinking", thinking}});
}

}  // namespace

Completion read_conversation(Json& chat, const ServedModel& model) {
  const Field body(chat);
  const Tokenizer& tokenizer = model.require_tokenizer();
  if (!model.chat_format) {
    fail<BadRequest>("This model has no chat template. Use /v1/completions, or start with --chat-template");
  }
  refuse_unsupported(body);
  refuse_adapter(body, model);
  const ToolChoice choice = read_tool_choice(chat);
  settle_thinking(chat);
  complete_history(model.markup, chat);
  const std::string prompt = model.chat_format->render(chat);

  Completion completion{
      .request = {.prompt = tokenizer.encode(prompt, /*add_special_tokens=*/false), .sampling = model.chat_defaults}};
  completion.request.sampling.max_new_tokens = kUntilContextEnds;
  Markup markup = model.markup;
  const bool has_tools = !body["tools"].is_unset();
  // Calls that cannot be parsed are marked with special tokens, which the client then needs to see.
  completion.output.skip_special_tokens = !has_tools || markup.calls != nullptr;
  read_sampling(body, completion);

  if (!has_tools) markup.calls = nullptr;
  if (body["continue_final_message"].flag(false) && !prompt.ends_with(kReasoningOpen)) markup.reasoning.reset();
  const ReasoningStart start = reasoning_start(prompt, markup.reasoning);
  if (auto form = shape_answer(chat, choice, markup.calls, read_form(body))) {
    completion.grammar = {answer_grammar::after_reasoning(markup.reasoning, start, std::move(form->format)),
                          form->exact};
  }
  completion.output.kept_tokens = markup.tokens(tokenizer);
  completion.parser.emplace(
      AnswerParser::Options{body["separate_reasoning"].flag(true) ? markup.reasoning : std::nullopt, start,
                            markup.calls, std::make_shared<ToolTypes>(member(chat, "tools"))});
  return completion;
}

bool ends_with_calls(const Sequence& sequence) {
  if (!sequence.ending || !sequence.parser || !std::holds_alternative<int32_t>(*sequence.ending)) return false;
  const Answer& answer = sequence.parser->answer();
  return std::ranges::count(answer, AnswerPart::kComplete, &AnswerPart::state) > 0 &&
         std::ranges::count(answer, AnswerPart::kBroken, &AnswerPart::state) == 0;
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
