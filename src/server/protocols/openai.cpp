#include "server/protocols/openai.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

namespace tandem::server::openai {

Json model_card(const ServedModel& model) {
  return {{"id", model.name},
          {"object", "model"},
          {"created", model.created},
          {"owned_by", "tandem"},
          {"root", model.name},
          {"parent", nullptr},
          {"max_model_len", model.generator->info().context_length}};
}

Json model_list(const ServedModel& model) { return {{"object", "list"}, {"data", Json::array({model_card(model)})}}; }

Json error_object(const Failure& failure) {
  return {{"object", "error"},
          {"message", failure.message},
          {"type", failure.status < 500 ? "invalid_request_error" : "server_error"},
          {"param", nullptr},
          {"code", failure.overflow ? Json("context_length_exceeded") : Json(failure.status)}};
}

Json error(const Failure& failure) {
  Json body = error_object(failure);
  body["code"] = failure.status;
  body["error"] = error_object(failure);
  return body;
}

ChoiceTranslation::ChoiceTranslation(const Field& body, const ServedModel& model, std::string_view id_prefix,
                                     std::string_view object)
    : model_(model),
      id_(read_request_id(body["rid"]).value_or(std::string(id_prefix) + new_request_id())),
      object_(object),
      streamed_(body["stream"].flag(false)),
      closing_usage_(body["stream_options"]["include_usage"].flag(false)),
      running_usage_(body["stream_options"]["continuous_usage_stats"].flag(false)) {}

void ChoiceTranslation::read_length(const Field& body, Completion& completion) const {
  completion.id = id_;
  for (const char* key : {"max_tokens", "max_completion_tokens"}) {
    if (body[key]) completion.max_new_tokens = body[key].integer(0, 0);
  }
}

Json ChoiceTranslation::whole(std::span<const Sequence> sequences) {
  Json choices = Json::array();
  for (size_t i = 0; i < sequences.size(); ++i) choices.push_back(full_choice(i, sequences[i], {}));
  Json reply = envelope(std::move(choices));
  reply["usage"] = usage(sequences);
  return reply;
}

std::vector<Json> ChoiceTranslation::events(size_t index, const Sequence& sequence, const Sent& sent) {
  Json choice = full_choice(index, sequence, sent);
  const bool has_text = choice.contains("delta") ? !choice["delta"].empty() : sequence.text.size() > sent.text_bytes;
  const bool has_news = !sent.anything || has_text || !choice["logprobs"].is_null();
  std::vector<Json> events;
  if (!has_news && !sequence.ending) return events;
  Json& event = events.emplace_back(envelope(Json::array({std::move(choice)})));
  if (running_usage_) event["usage"] = usage({&sequence, 1});
  return events;
}

std::vector<Json> ChoiceTranslation::closing_events(std::span<const Sequence> sequences) {
  std::vector<Json> events;
  if (closing_usage_) events.emplace_back(envelope(Json::array()))["usage"] = usage(sequences);
  return events;
}

// Not a comment line, which SGLang's own benchmark would parse as JSON.
std::vector<Json> ChoiceTranslation::keep_alive_events(size_t index, const Sequence& sequence, const Sent& /*sent*/) {
  Json choice{{"index", index}, {"finish_reason", nullptr}, {"matched_stop", nullptr}, {"logprobs", nullptr}};
  choice.update(empty_choice(index));
  std::vector events(1, envelope(Json::array({std::move(choice)})));
  if (running_usage_) events.back()["usage"] = usage({&sequence, 1});
  return events;
}

std::vector<Json> ChoiceTranslation::failure_events(const Failure& failure) {
  return std::vector(1, Json{{"error", error_object(failure)}});
}

std::string ChoiceTranslation::token_label(int32_t token) const {
  const std::string_view bytes = model_.token_bytes(token);
  if (bytes.empty()) return fmt::format("token_id:{}", token);
  if (model_.tokenizer->decode({&token, 1}, /*skip_special_tokens=*/false) == bytes) return std::string(bytes);
  std::string label = "bytes:";
  for (const char byte : bytes) label += fmt::format("\\x{:02x}", static_cast<uint8_t>(byte));
  return label;
}

Json ChoiceTranslation::envelope(Json choices) const {
  return {{"id", id_},
          {"object", object_},
          {"created", created_},
          {"model", model_.name},
          {"choices", std::move(choices)},
          {"usage", nullptr}};
}

Json ChoiceTranslation::usage(std::span<const Sequence> sequences) const {
  size_t prompt_tokens = 0;
  size_t cached_tokens = 0;
  size_t completion_tokens = 0;
  int reasoning_tokens = 0;
  for (size_t i = 0; i < sequences.size(); ++i) {
    const bool repeats_prompt = i > 0 && sequences[i].prompt_index == sequences[i - 1].prompt_index;
    if (!repeats_prompt) {
      prompt_tokens += sequences[i].prompt.size();
      cached_tokens += sequences[i].cached_tokens;
    }
    completion_tokens += sequences[i].tokens.size();
    reasoning_tokens += sequences[i].reasoning_tokens;
  }
  return {{"prompt_tokens", prompt_tokens},
          {"completion_tokens", completion_tokens},
          {"total_tokens", prompt_tokens + completion_tokens},
          {"reasoning_tokens", reasoning_tokens},
          {"prompt_tokens_details", {{"cached_tokens", cached_tokens}}},
          {"completion_tokens_details", {{"reasoning_tokens", reasoning_tokens}}}};
}

Json ChoiceTranslation::full_choice(size_t index, const Sequence& sequence, const Sent& sent) {
  Json full{{"index", index}, {"finish_reason", nullptr}, {"matched_stop", nullptr}};
  if (sequence.ending) {
    full["finish_reason"] = std::holds_alternative<ReachedLength>(*sequence.ending) ? "length" : "stop";
    if (sequence.was_aborted()) full["finish_reason"] = "abort";
    if (const auto* token = std::get_if<int32_t>(&*sequence.ending)) full["matched_stop"] = *token;
    if (const auto* text = std::get_if<std::string>(&*sequence.ending)) full["matched_stop"] = *text;
  }
  full.update(choice(index, sequence, sent));
  return full;
}

}  // namespace tandem::server::openai
