#include "server/protocols/anthropic.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "server/protocols/chat.h"

namespace tandem::server::anthropic {
namespace {

// Clients require one, and send it back. Nothing checks it.
constexpr std::string_view kSignature = "dGFuZGVt";

Json block_of(const AnswerPart& part, bool whole) {
  const std::string_view text = whole ? std::string_view(part.text) : "";
  if (part.kind == AnswerPart::kText) return {{"type", "text"}, {"text", text}};
  if (part.kind == AnswerPart::kReasoning)
    return {{"type", "thinking"}, {"thinking", text}, {"signature", whole ? kSignature : ""}};
  return {{"type", "tool_use"},
          {"id", new_item_id("toolu")},
          {"name", part.name},
          {"input", whole ? parse_json(text) : Json::object()}};
}

Json delta_of(AnswerPart::Kind kind, std::string_view text) {
  if (kind == AnswerPart::kText) return {{"type", "text_delta"}, {"text", text}};
  if (kind == AnswerPart::kReasoning) return {{"type", "thinking_delta"}, {"thinking", text}};
  return {{"type", "input_json_delta"}, {"partial_json", text}};
}

Json stop_of(const Sequence& sequence) {
  Json stop{{"stop_reason", ends_with_calls(sequence) ? "tool_use" : "end_turn"}, {"stop_sequence", nullptr}};
  if (std::holds_alternative<ReachedLength>(*sequence.ending)) stop["stop_reason"] = "max_tokens";
  if (const auto* text = std::get_if<std::string>(&*sequence.ending))
    stop = {{"stop_reason", "stop_sequence"}, {"stop_sequence", *text}};
  return stop;
}

Json usage_of(const Sequence& sequence) {
  return {{"input_tokens", sequence.prompt.size() - sequence.cached_tokens},
          {"cache_creation_input_tokens", 0},
          {"cache_read_input_tokens", sequence.cached_tokens},
          {"output_tokens", sequence.tokens.size()}};
}

class Message final : public Translation {
 public:
  Message(const Field& body, const ServedModel& model, Generation& generation)
      : model_(model), streamed_(body["stream"].flag(false)) {
    if (!body["max_tokens"]) body["max_tokens"].refuse("is required");
    Completion completion = read_request(body, model);
    // Agents ask for more than many contexts hold, so it is only a limit.
    completion.request.sampling.max_new_tokens = body["max_tokens"].integer(0, 1);
    completion.id = id_;
    generation.add(std::move(completion));
  }

  [[nodiscard]] bool streamed() const override { return streamed_; }
  [[nodiscard]] bool names_events() const override { return true; }
  [[nodiscard]] bool reports_aborts() const override { return false; }

  Json whole(std::span<const Sequence> sequences) override {
    Json message = empty_message(sequences[0]);
    for (const AnswerPart& part : sequences[0].parser->answer()) {
      if (part.state != AnswerPart::kBroken) message["content"].push_back(block_of(part, true));
    }
    message.update(stop_of(sequences[0]));
    return message;
  }

  std::vector<Json> events(size_t /*index*/, const Sequence& sequence, const Sent& /*sent*/) override {
    std::vector<Json> events = opening_events(sequence);
    const auto add = [&](const char* type) -> Json& {
      return events.emplace_back(Json{{"type", type}, {"index", blocks_}});
    };
    for (const auto& [index, part, starts, text, ends] : reader_.read(sequence)) {
      if (starts && part.state == AnswerPart::kBroken) continue;
      if (starts) add("content_block_start")["content_block"] = block_of(part, false);
      if (!text.empty()) add("content_block_delta")["delta"] = delta_of(part.kind, text);
      if (!ends) continue;
      if (part.kind == AnswerPart::kReasoning)
        add("content_block_delta")["delta"] = {{"type", "signature_delta"}, {"signature", kSignature}};
      add("content_block_stop");
      ++blocks_;
    }
    return events;
  }

  std::vector<Json> closing_events(std::span<const Sequence> sequences) override {
    std::vector<Json> events;
    events.push_back({{"type", "message_delta"}, {"delta", stop_of(sequences[0])}, {"usage", usage_of(sequences[0])}});
    events.push_back({{"type", "message_stop"}});
    return events;
  }

  std::vector<Json> keep_alive_events(size_t /*index*/, const Sequence& sequence, const Sent& /*sent*/) override {
    std::vector<Json> events = opening_events(sequence);
    events.push_back({{"type", "ping"}});
    return events;
  }

  std::vector<Json> failure_events(const Failure& failure) override { return std::vector(1, error(failure)); }

 private:
  // Before the first token, its usage does not know the cached tokens. The closing events correct that.
  std::vector<Json> opening_events(const Sequence& sequence) {
    if (std::exchange(started_, true)) return {};
    return std::vector(1, Json{{"type", "message_start"}, {"message", empty_message(sequence)}});
  }

  [[nodiscard]] Json empty_message(const Sequence& sequence) const {
    return {{"id", id_},
            {"type", "message"},
            {"role", "assistant"},
            {"model", model_.name},
            {"content", Json::array()},
            {"stop_reason", nullptr},
            {"stop_sequence", nullptr},
            {"usage", usage_of(sequence)}};
  }

  const ServedModel& model_;
  bool streamed_;
  bool started_ = false;
  std::string id_ = new_item_id("msg");
  AnswerReader reader_;
  int blocks_ = 0;  // that have ended
};

}  // namespace

std::unique_ptr<Translation> read_message(Json& body, const ServedModel& model, Generation& generation) {
  return std::make_unique<Message>(Field(body), model, generation);
}

HttpPiece count_tokens(const Call& call) {
  const Json body = parse_object(call.request.body);
  return {.body = dump_json({{"input_tokens", read_request(Field(body), call.model).request.prompt.size()}})};
}

Json error(const Failure& failure) {
  const int status = failure.status;
  const char* type = status < 500 ? "invalid_request_error" : "api_error";
  if (status == 401) type = "authentication_error";
  if (status == 403) type = "permission_error";
  if (status == 404) type = "not_found_error";
  if (status == 413) type = "request_too_large";
  if (status == 503) type = "overloaded_error";
  std::string message = failure.message;
  if (const auto& overflow = failure.overflow) {
    // A prompt that fills the context exactly leaves no room for a token.
    message = fmt::format("prompt is too long: {} tokens > {} maximum. {}", overflow->prompt_tokens,
                          std::min(overflow->context, overflow->prompt_tokens - 1), kOverflowRemedy);
  }
  return {{"type", "error"}, {"error", {{"type", type}, {"message", std::move(message)}}}};
}

}  // namespace tandem::server::anthropic
