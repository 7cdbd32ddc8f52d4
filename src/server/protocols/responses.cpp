#include "server/protocols/responses.h"

#include <fmt/core.h>

#include <array>
#include <nlohmann/json.hpp>

#include "server/protocols/chat.h"
#include "server/protocols/openai.h"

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

Json new_output_item(std::string_view id_prefix, std::string_view type) {
  return {{"id", new_item_id(id_prefix)}, {"type", type}, {"status", "in_progress"}};
}

Json empty_text_item(AnswerPart::Kind kind) {
  Json item = new_output_item(kItemNames.at(kind).id_prefix, kItemNames.at(kind).type);
  item["content"] = Json::array();
  item.update(kind == AnswerPart::kText ? Json{{"role", "assistant"}} : Json{{"summary", Json::array()}});
  return item;
}

Json empty_call_item(const Toolbox::Tool& tool) {
  if (tool.kind == Toolbox::Kind::kToolSearch) {
    Json item = new_output_item("tsc", "tool_search_call");
    item.update({{"call_id", new_item_id("call")}, {"execution", "client"}, {"arguments", Json::object()}});
    return item;
  }
  const bool is_custom = tool.kind == Toolbox::Kind::kCustom;
  const ItemNames& names = kItemNames.at(AnswerPart::kCall);
  Json item = is_custom ? new_output_item("ctc", "custom_tool_call") : new_output_item(names.id_prefix, names.type);
  item.update({{"call_id", new_item_id("call")}, {"name", tool.name}, {is_custom ? "input" : "arguments", ""}});
  if (!tool.space.empty()) item["namespace"] = tool.space;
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
        items_(gather_items(body, *model.responses)) {
    generation.expect_input(items_.size());
    Completion completion = read_completion(body, model);
    int& length = completion.request.sampling.max_new_tokens;
    length = body["max_output_tokens"].integer(length, 1);
    completion.id = new_item_id("resp");
    response_ = {{"id", completion.id},    {"object", "response"},          {"created_at", std::time(nullptr)},
                 {"model", model.name},    {"status", "in_progress"},       {"output", Json::array()},
                 {"error", nullptr},       {"incomplete_details", nullptr}, {"usage", nullptr},
                 {"tools", Json::array()}, {"tool_choice", "auto"},         {"parallel_tool_calls", true}};
    for (const char* key : {"tools", "tool_choice", "parallel_tool_calls", "instructions", "previous_response_id",
                            "max_output_tokens", "temperature", "top_p", "reasoning", "text", "metadata", "store"}) {
      if (body[key]) response_[key] = verbatim_json(dump_json(body[key].json()));
    }
    try {
      generation.add(std::move(completion));
    } catch (const ContextOverflow& overflow) {
      generation.refuse(overflow.failure());
    }
    if (store_ == nullptr) std::string().swap(items_);
    generation.add_items(items_.size() / 8);
  }

  [[nodiscard]] bool streamed() const override { return streamed_; }
  [[nodiscard]] bool names_events() const override { return true; }
  // As at OpenAI. Codex compacts only on a response.failed event.
  [[nodiscard]] bool streams_failure(const Failure& failure) const override { return streamed_ && failure.overflow; }

  Json whole(std::span<const Sequence> sequences) override {
    events(0, sequences[0], {});
    return std::move(closing_events(sequences).back()["response"]);
  }

  std::vector<Json> events(size_t /*index*/, const Sequence& sequence, const Sent& /*sent*/) override {
    start_stream();
    for (const auto& [index, part, starts, text, ends] : reader_.read(sequence)) {
      const Toolbox::Tool tool = part.kind == AnswerPart::kCall ? toolbox_.find(part.name) : Toolbox::Tool();
      if (tool.kind != Toolbox::Kind::kFunction) {
        if (part.state == AnswerPart::kComplete) add_whole_call(tool, part.text);
        continue;
      }
      if (starts && part.state == AnswerPart::kBroken) continue;
      if (starts) start_item(part.kind, tool);
      if (!text.empty()) add_text_event(part.kind, "delta")["delta"] = text;
      const bool is_cut = sequence.was_cut_off() && index + 1 == sequence.parser->answer().size();
      if (ends) end_item(part, part.kind == AnswerPart::kCall ? part.state == AnswerPart::kComplete : !is_cut);
    }
    return std::exchange(events_, {});
  }

  std::vector<Json> closing_events(std::span<const Sequence> sequences) override {
    const bool aborted = sequences[0].was_aborted();
    const bool cut = sequences[0].was_cut_off() && !aborted;
    response_["status"] = cut ? "incomplete" : aborted ? "cancelled" : "completed";
    if (cut) response_["incomplete_details"] = {{"reason", "max_output_tokens"}};
    response_["usage"] = token_usage(sequences[0]);
    if (store_ != nullptr) store();
    add_event(cut || aborted ? "incomplete" : "completed")["response"] = std::move(response_);
    return std::exchange(events_, {});
  }

  // Codex hangs up on a stream that has only comment lines.
  std::vector<Json> keep_alive_events(size_t /*index*/, const Sequence& /*sequence*/, const Sent& /*sent*/) override {
    if (next_event_ > 0) add_event("in_progress")["response"] = response_;
    start_stream();
    return std::exchange(events_, {});
  }

  std::vector<Json> failure_events(const Failure& failure) override {
    start_stream();
    const Json detail = error(failure)["error"];
    events_.push_back({{"type", "error"},
                       {"sequence_number", next_event_++},
                       {"code", detail["code"]},
                       {"message", detail["message"]},
                       {"param", nullptr},
                       {"error", detail}});
    const Json code =
        failure.overflow ? detail["code"] : Json(failure.status < 500 ? "invalid_prompt" : "server_error");
    response_["status"] = "failed";
    response_["error"] = {{"code", code}, {"message", detail["message"]}};
    add_event("failed")["response"] = std::move(response_);
    return std::exchange(events_, {});
  }

 private:
  Completion read_completion(const Field& body, const ServedModel& model) {
    const Json parsed = parse_json(items_);
    const Field items(parsed, "input");
    toolbox_ = read_tools(body, items);
    return read_request(body, items, model, toolbox_);
  }

  void store() {
    ResponseStore::Entry entry{response_["id"], dump_json(response_), std::move(items_)};
    for (const Json& item : response_["output"]) {
      const std::string& text = entry.outputs.emplace_back(item["id"], dump_json(item)).second;
      entry.items.insert(entry.items.size() - 1, (entry.items.size() > 2 ? "," : "") + text);
    }
    store_->add(std::move(entry));
  }

  void start_stream() {
    if (next_event_ > 0) return;
    for (const char* type : {"created", "in_progress"}) add_event(type)["response"] = response_;
  }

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

  void start_item(AnswerPart::Kind kind, const Toolbox::Tool& tool) {
    const bool is_call = kind == AnswerPart::kCall;
    const Json& item = response_["output"].emplace_back(is_call ? empty_call_item(tool) : empty_text_item(kind));
    add_item_event("output_item.added")["item"] = item;
    if (!is_call) add_content_event("content_part.added", kind)["part"] = content_of(kind, "");
  }

  // The client does not get these calls' arguments as the model wrote them, so they wait until they are complete.
  void add_whole_call(const Toolbox::Tool& tool, std::string_view arguments) {
    start_item(AnswerPart::kCall, tool);
    Json& item = response_["output"].back();
    if (tool.kind == Toolbox::Kind::kCustom) {
      item["input"] = custom_input(arguments);
      add_content_event("custom_tool_call_input.delta", AnswerPart::kCall)["delta"] = item["input"];
      add_content_event("custom_tool_call_input.done", AnswerPart::kCall)["input"] = item["input"];
    } else {
      item["arguments"] = parse_json(arguments);
    }
    item["status"] = "completed";
    add_item_event("output_item.done")["item"] = item;
  }

  void end_item(const AnswerPart& part, bool is_complete) {
    Json& item = response_["output"].back();
    item["status"] = is_complete ? "completed" : "incomplete";
    if (part.kind == AnswerPart::kCall) {
      item["arguments"] = part.text;
      add_text_event(part.kind, "done").update({{"name", item["name"]}, {"arguments", part.text}});
    } else {
      add_text_event(part.kind, "done")["text"] = part.text;
      add_content_event("content_part.done", part.kind)["part"] =
          item["content"].emplace_back(content_of(part.kind, part.text));
    }
    add_item_event("output_item.done")["item"] = item;
  }

  ResponseStore* store_;  // null if it is not to be kept
  bool streamed_;
  std::string items_;  // the conversation so far, as a JSON list
  Toolbox toolbox_;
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
  if (!entry) return error_piece(call.write_error, {404, "This server does not have that response, or no longer"});
  return {.body = entry->response};
}

Json error(const Failure& failure) {
  Json detail = openai::error_object(failure);
  if (failure.overflow) {
    detail["message"] = "Your input exceeds the context window of this model. " + failure.message;
  } else {
    detail["code"] = std::to_string(failure.status);
  }
  return {{"error", std::move(detail)}};
}

}  // namespace tandem::server::responses
