#include "chat/templates/markers.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <utility>

#include "chat/templates/python_text.h"
#include "chat/templates/quote_mark.h"
#include "tokenizer/added_tokens.h"

namespace tandem {
namespace {

using Json = Conversation::Json;

bool is_letter_or_digit(char byte) { return std::isalnum(static_cast<unsigned char>(byte)) != 0; }

// Vocabularies also add words and runs of spaces. GLM adds "/nothink", which is for users to type.
bool is_ordinary_text(std::string_view token) {
  return python_lstrip(token).empty() || token.starts_with('/') || std::ranges::all_of(token, is_letter_or_digit);
}

// Of every family, as a model writes its own whether or not a parser reads it.
std::string answer_markup_text() {
  std::string text = fmt::format("{} {}", kReasoningOpen, kReasoningClose);
  for (const CallMarkup& calls : call_markups()) {
    text += fmt::format(" {} {} {} {} {} {} {} {}", calls.block_open, calls.block_close, calls.call_open,
                        calls.name_close, calls.call_close, calls.key_open, calls.key_close, calls.value_close);
  }
  return text;
}

}  // namespace

Markers::Markers(const Tokenizer& tokenizer, std::string_view format_text, const Markup& markup)
    : tokenizer_(tokenizer),
      kinds_(tokenizer.vocab_size(), Kind::kText),
      // Calls that no parser reads reach the client with their special tokens, and come back so.
      least_from_assistant_(markup.calls != nullptr ? Kind::kControl : Kind::kTurn) {
  const AddedTokenMatcher& added = tokenizer.added_tokens();
  const auto skip_text = [](std::string_view) {};
  for (const AddedToken& token : added.tokens()) {
    if (token.special && !is_ordinary_text(token.content)) kinds_[token.id] = Kind::kControl;
  }
  added.split(format_text, skip_text, [&](int32_t token) {
    if (!is_ordinary_text(tokenizer.bytes(token))) kinds_[token] = Kind::kTurn;
  });
  const auto on_markup = [&](int32_t token) {
    kinds_[token] = tokenizer.is_special(token) ? Kind::kAnswerMarkup : Kind::kText;
  };
  added.split(answer_markup_text(), skip_text, on_markup);
  std::ranges::for_each(markup.tokens(tokenizer), on_markup);
  if (const std::optional<int32_t> eos = tokenizer.eos_token_id()) kinds_[*eos] = Kind::kTurn;
}

bool Markers::starts_with_marker(std::string_view text, Kind least) const {
  return tokenizer_.added_tokens().longest_at_start(
             text, [&](const AddedToken& token, const char*) { return kinds_[token.id] >= least; }) != nullptr;
}

// Qwen3-Coder's template puts a schema's keys between angle brackets. Single words are left alone, as templates look
// values up by them.
bool Markers::completes_a_tag(std::string_view text, Kind least) const {
  const std::string_view start = text.substr(0, tokenizer_.added_tokens().longest());
  if (std::ranges::all_of(start, is_letter_or_digit)) return false;
  return starts_with_marker(fmt::format("<{}>", start), least) ||
         starts_with_marker(fmt::format("</{}>", start), least);
}

void Markers::quote_text(std::string& text, Kind least) const {
  const AddedTokenMatcher& added = tokenizer_.added_tokens();
  const std::string_view whole = text;
  const size_t end = python_rstrip(whole).size();  // a template may trim the rest
  std::string quoted;
  size_t copied = 0;
  for (size_t at = 0; at < end; ++at) {
    const bool in_tag = at == 0 && completes_a_tag(whole, least);
    if (!in_tag && !added.can_start(whole[at])) continue;
    // The next message, or the template, may finish a marker that this text begins.
    const bool unfinished =
        end - at < added.longest() && !is_letter_or_digit(whole[at]) && added.is_unfinished(whole.substr(at, end - at));
    if (!in_tag && !unfinished && !starts_with_marker(whole.substr(at), least)) continue;
    quoted.append(whole.substr(copied, at - copied)).push_back(kQuoteMark);
    copied = at;
  }
  if (!quoted.empty()) text = std::move(quoted.append(whole.substr(copied)));
}

void Markers::quote_json(Json& value, Kind least) const {
  if (value.is_string()) quote_text(value.get_ref<std::string&>(), least);
  if (value.is_array()) {
    for (Json& item : value) quote_json(item, least);
  }
  if (!value.is_object()) return;
  Json::object_t quoted;
  quoted.reserve(value.size());
  for (auto& [name, inner] : value.get_ref<Json::object_t&>()) {
    std::string key = name;
    quote_text(key, least);
    quote_json(inner, least);
    quoted.emplace_back(std::move(key), std::move(inner));
  }
  value = std::move(quoted);
}

void Markers::quote(Conversation& conversation) const {
  for (Json& message : conversation.messages) {
    Kind least = is_instruction(message) ? Kind::kControl : Kind::kAnswerMarkup;
    if (has_role(message, "assistant")) least = least_from_assistant_;
    for (const auto& [key, value] : message.items()) {
      if (key != "role") quote_json(value, least);
    }
  }
  for (Json* given : {&conversation.tools, &conversation.response_schema, &conversation.options}) {
    quote_json(*given, Kind::kAnswerMarkup);
  }
}

Prompt Markers::encode(std::string rendered) const {
  std::vector<bool> quoted(rendered.size());
  size_t size = std::min(rendered.find(kQuoteMark), rendered.size());
  for (size_t at = size; at < rendered.size(); ++at) {
    if (rendered[at] == kQuoteMark) {
      quoted[size] = true;
    } else {
      rendered[size++] = rendered[at];
    }
  }
  rendered.resize(size);
  std::vector<int32_t> tokens =
      tokenizer_.encode_quoted(rendered, quoted, [&](int32_t token) { return kinds_[token] != Kind::kText; });
  return {std::move(rendered), std::move(tokens)};
}

}  // namespace tandem
