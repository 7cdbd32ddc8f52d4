#include "server/responses.h"

#include <fmt/core.h>

#include <array>
#include <nlohmann/json.hpp>

#include "server/chat.h"
#include "server/openai.h"

namespace tandem::server::responses {
namespace {

struct ItemNames {
  const char* id_prefix;
  const char* type;
  const char* text;  // the type of its content, and the middle of its events' types
};

// By AnswerPart::Kind.
constexpr std::array kItemNames{ItemNames{"rs", "reasoning", "reasoning_text"},
                                ItemNames{"msg", "message", "output_text"},
                                ItemNames{"fc", "function_call", "function_call_arguments"}};

Json content_of(AnswerPart::Kind kind, std::string_view text) {
  Json content{{"type", kItemNames.at(kind).text}, {"text", text}};
  if (kind == AnswerPart::kText) content["annotations"] = Json::array();
  return content;
}

Json empty_item(const AnswerPart& part) {
  const ItemNames& names = kItemNames.at(part.kind);
  Json item{{"id", new_item_id(names.id_prefix)}, {"type", names.type}, {"status", "in_progress"}};
  if (part.kind == AnswerPart::kCall) {
    item.update({{"call_id", new_item_id("call")}, {"name", part.name}, {"arguments", ""}});
    return item;
  }
  item["content"] = Json::array();
  item.update(part.kind == AnswerPart::kText ? Json{{"role", "assistant"}} : Json{{"summary", Json::array()}});
  return item;
}

Json token_usage(const Sequence& sequence) {
  return {{"input_tokens", sequence.prompt.size()},
          {"input_tokens_details", {{"cached_tokens", sequence.cached_tokens}, {"cache_write_tokens", 0}}},
          {"output_tokens", sequence.tokens.size()},
          {"output_tokens_details", {{"reasoning_tokens", sequence.reasoning_tokens}}},
          {"total_tokens", sequence.prompt.size() + sequence.tokens.size()}};
}

// A whole reply is made by going through its events too.
class Response final : public Translation {
 public:
  Response(const Field& body, const ServedModel& model, Generation& generation)
      : store_(body["store"].flag(true) ? model.responses.get() : nullptr),
        streamed_(body["stream"].flag(false)),
        items_(read_items(body, *model.responses)) {
    Json chat = to_chat(body, items_);
    Completion completion = read_conversation(chat, model);
    completion.request.sampling.max_new_tokens = body["max_output_tokens"].integer(kUntilContextEnds, 1);
    completion.id = new_item_id("resp");
    response_ = {{"id", completion.id},    {"object", "response"},          {"created_at", std::time(nullptr)},
                 {"model", model.name},    {"status", "in_progress"},       {"output", Json::array()},
                 {"error", nullptr},       {"incomplete_details", nullptr}, {"usage", nullptr},
                 {"tools", Json::array()}, {"tool_choice", "auto"},         {"parallel_tool_calls", true}};
    for (const char* key : {"tools", "tool_choice", "parallel_tool_calls", "instructions", "previous_response_id",
                            "max_output_tokens", "temperature", "top_p", "reasoning", "text", "metadata", "store"}) {
      if (body[key]) response_[key] = body[key].json();
    }
    generation.add(std::move(completion));
  }

  [[nodiscard]] bool streamed() const override { return streamed_; }
  [[nodiscard]] bool names_events() const override { return true; }

  Json whole(std::span<const Sequence> sequences) override {
    events(0, sequences[0], {.anything = true});
    return std::move(closing_events(sequences).back()["response"]);
  }

  std::vector<Json> events(size_t /*index*/, const Sequence& sequence, const Sent& sent) override {
    if (!sent.anything) {
      for (const char* type : {"created", "in_progress"}) add_event(type)["response"] = response_;
    }
    for (const auto& [index, part, starts, text, ends] : reader_.read(sequence)) {
      if (starts && part.state == AnswerPart::kBroken) continue;
      if (starts) start_item(part);
      if (!text.empty()) add_text_event(part.kind, "delta")["delta"] = text;
      if (ends) end_item(part);
    }
    return std::exchange(events_, {});
  }

  std::vector<Json> closing_events(std::span<const Sequence> sequences) override {
    const Ending& ending = *sequences[0].ending;
    const bool cut = std::holds_alternative<ReachedLength>(ending);
    const bool aborted = std::holds_alternative<Aborted>(ending);
    response_["status"] = cut ? "incomplete" : aborted ? "cancelled" : "completed";
    if (cut) response_["incomplete_details"] = {{"reason", "max_output_tokens"}};
    response_["usage"] = token_usage(sequences[0]);
    if (store_ != nullptr) {
      items_.insert(items_.end(), response_["output"].begin(), response_["output"].end());
      store_->add({response_["id"], dump_json(response_), dump_json(items_)});
    }
    add_event(cut || aborted ? "incomplete" : "completed")["response"] = std::move(response_);
    return std::exchange(events_, {});
  }

 private:
  Json& add_event(std::string_view type) {
    return events_.emplace_back(Json{{"type", fmt::format("response.{}", type)}, {"sequence_number", next_event_++}});
  }
  Json& add_item_event(std::string_view type) {
    Json& event = add_event(type);
    event["output_index"] = response_["output"].size() - 1;
    return event;
  }
  Json& add_content_event(std::string_view type, AnswerPart::Kind kind) {
    Json& event = add_item_event(type);
    event["item_id"] = response_["output"].back()["id"];
    if (kind != AnswerPart::kCall) event["content_index"] = 0;
    return event;
  }
  Json& add_text_event(AnswerPart::Kind kind, std::string_view stage) {
    Json& event = add_content_event(fmt::format("{}.{}", kItemNames.at(kind).text, stage), kind);
    if (kind == AnswerPart::kText) event["logprobs"] = Json::array();
    return event;
  }

  void start_item(const AnswerPart& part) {
    const Json& item = response_["output"].emplace_back(empty_item(part));
    add_item_event("output_item.added")["item"] = item;
    if (part.kind != AnswerPart::kCall)
      add_content_event("content_part.added", part.kind)["part"] = content_of(part.kind, "");
  }

  void end_item(const AnswerPart& part) {
    Json& item = response_["output"].back();
    item["status"] = part.state == AnswerPart::kBroken ? "incomplete" : "completed";
    if (part.kind == AnswerPart::kCall) {
      item["arguments"] = part.text;
      add_text_event(part.kind, "done").update({{"name", part.name}, {"arguments", part.text}});
    } else {
      add_text_event(part.kind, "done")["text"] = part.text;
      add_content_event("content_part.done", part.kind)["part"] =
          item["content"].emplace_back(content_of(part.kind, part.text));
    }
    add_item_event("output_item.done")["item"] = item;
  }

  ResponseStore* store_;  // null if it is not to be kept
  bool streamed_;
  Json items_;
  Json response_;
  AnswerReader reader_;
  std::vector<Json> events_;
  int next_event_ = 0;
};

}  // namespace

std::unique_ptr<Translation> read_response(Json& body, const ServedModel& model, Generation& generation) {
  return std::make_unique<Response>(Field(body), model, generation);
}

HttpPiece stored(const Call& call) {
  const auto entry = call.model.responses->find(std::string_view(call.request.path).substr(kStoredPath.size()));
  if (!entry) return error_piece(call.write_error, 404, "This server does not have that response, or no longer");
  return {.body = entry->response};
}

Json error(int status, std::string_view message, bool in_stream) {
  Json error = openai::error(status, message, false);
  error["code"] = std::to_string(status);
  if (!in_stream) return {{"error", std::move(error)}};
  return {{"type", "error"}, {"code", error["code"]}, {"message", message}, {"param", nullptr}, {"error", error}};
}

}  // namespace tandem::server::responses
