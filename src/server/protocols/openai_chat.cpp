#include <nlohmann/json.hpp>

#include "server/protocols/chat.h"
#include "server/protocols/openai.h"
#include "server/protocols/toolbox.h"

namespace tandem::server::openai {
namespace {

void append_to(Json& text, std::string_view more) {
  if (text.is_null()) text = "";
  text.get_ref<std::string&>() += more;
}

// Turns a chat's custom tools, and their calls in its history, into functions.
Toolbox flatten_tools(Json& chat) {
  Toolbox toolbox;
  const Field body(chat);
  if (!body["tools"].is_unset() && !body["tools"].is_list()) body["tools"].refuse("must be a list");
  for (const Field& tool : body["tools"].is_list() ? body["tools"].items() : std::vector<Field>()) {
    const std::string_view type = tool["type"].text("function");
    if (type == "custom") {
      toolbox.add({.name = std::string(tool["custom"]["name"].text()), .kind = Toolbox::Kind::kCustom}, tool["custom"]);
    } else if (type == "function") {
      toolbox.add_verbatim(tool.json());
    } else {
      tool["type"].refuse(fmt::format("is '{:.40}', and must be function or custom", type));
    }
  }
  toolbox.declare_in(chat);
  if (!body["messages"].is_list()) return toolbox;
  for (Json& message : chat["messages"]) {
    if (!message.is_object() || !message.contains("tool_calls") || !message["tool_calls"].is_array()) continue;
    for (Json& given : message["tool_calls"]) {
      const Field call(given, "A tool call");
      if (call["type"].text() != "custom") continue;
      given = history_call(call["id"].text(), call["custom"]["name"].text(),
                           custom_arguments(call["custom"]["input"].text()));
    }
  }
  return toolbox;
}

class Chat final : public ChoiceTranslation {
 public:
  Chat(const Field& body, Json& json, const ServedModel& model, Generation& generation)
      : ChoiceTranslation(body, model, "chatcmpl-",
                          body["stream"].flag(false) ? "chat.completion.chunk" : "chat.completion"),
        logprobs_(body["logprobs"].flag(false)),
        streams_reasoning_(body["stream_reasoning"].flag(true)),
        toolbox_(flatten_tools(json)) {
    Completion completion = read_conversation(json, model);
    read_length(body, completion);
    completion.reports_logprobs = logprobs_;
    if (logprobs_) completion.request.top_logprobs = body["top_logprobs"].integer(0, 0, kMaxTopLogprobs);
    generation.add(std::move(completion));
    progress_.resize(generation.sequences().size());
  }

 private:
  struct Progress {
    AnswerReader reader;
    int calls = 0;
    bool has_role = false;  // clients join a stream's strings, so it goes out once
  };

  Json choice(size_t index, const Sequence& sequence, const Sent& sent) override {
    Json message = new_message(index);
    for (const AnswerReader::News& news : progress_[index].reader.read(sequence)) add(news, progress_[index], message);
    if (message.empty()) message["content"] = "";  // its tokens may have no text yet, and clients index this
    if (!streamed() && message.contains("tool_calls") && message["content"].get_ref<std::string&>().empty())
      message["content"] = nullptr;
    Json choice{{streamed() ? "delta" : "message", std::move(message)},
                {"logprobs", logprobs_ ? logprobs(std::span(sequence.tokens).subspan(sent.tokens)) : Json()}};
    if (ends_with_calls(sequence)) choice["finish_reason"] = "tool_calls";
    return choice;
  }

  Json empty_choice(size_t index) override {
    Json delta = new_message(index);
    delta["content"] = "";
    return {{"delta", std::move(delta)}};
  }

  Json new_message(size_t index) {
    if (std::exchange(progress_[index].has_role, true)) return Json::object();
    return {{"role", "assistant"}, {"content", ""}};
  }

  void add_call(const AnswerReader::News& news, Progress& progress, Json& message) const {
    const AnswerPart& part = news.part;
    if (toolbox_.find(part.name).kind == Toolbox::Kind::kCustom) {
      if (part.state != AnswerPart::kComplete) return;
      message["tool_calls"].push_back({{"id", new_item_id("call")},
                                       {"type", "custom"},
                                       {"custom", {{"name", part.name}, {"input", custom_input(part.text)}}},
                                       {"index", progress.calls++}});
      return;
    }
    if (news.starts && part.state == AnswerPart::kBroken) return;
    Json& call = message["tool_calls"].emplace_back();
    if (news.starts) call = {{"id", new_item_id("call")}, {"type", "function"}, {"function", {{"name", part.name}}}};
    progress.calls += news.starts ? 1 : 0;
    call["index"] = progress.calls - 1;
    call["function"]["arguments"] = news.text;
  }

  void add(const AnswerReader::News& news, Progress& progress, Json& message) const {
    if (news.part.kind == AnswerPart::kCall) {
      add_call(news, progress, message);
    } else if (news.part.kind == AnswerPart::kReasoning && !streams_reasoning_) {
      if (news.ends) append_to(message["reasoning_content"], news.part.text);
    } else if (!news.text.empty()) {
      append_to(message[news.part.kind == AnswerPart::kText ? "content" : "reasoning_content"], news.text);
    }
  }

  [[nodiscard]] Json logprobs(std::span<const TokenScore> scores) const {
    JsonListWriter content;
    for (const TokenScore& score : scores) {
      Json row = entry(score.token, score.logprob);
      Json& top = row["top_logprobs"] = Json::array();
      for (const auto& [token, logprob] : score.top) top.push_back(entry(token, logprob));
      content.add(row);
    }
    return {{"content", content.take()}};
  }

  [[nodiscard]] Json entry(int32_t token, float logprob) const {
    const std::string_view bytes = model().token_bytes(token);
    return {{"token", token_label(token)},
            {"logprob", logprob},
            {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
  }

  bool logprobs_;
  bool streams_reasoning_;
  Toolbox toolbox_;
  std::vector<Progress> progress_;  // by sequence
};

}  // namespace

std::unique_ptr<Translation> read_chat(Json& body, const ServedModel& model, Generation& generation) {
  return std::make_unique<Chat>(Field(body), body, model, generation);
}

}  // namespace tandem::server::openai
