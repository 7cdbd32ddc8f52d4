#include <nlohmann/json.hpp>

#include "server/chat.h"
#include "server/openai.h"

namespace tandem::server::openai {
namespace {

void append_to(Json& text, std::string_view more) {
  if (text.is_null()) text = "";
  text.get_ref<std::string&>() += more;
}

class Chat final : public ChoiceTranslation {
 public:
  Chat(const Field& body, Json& json, const ServedModel& model, Generation& generation)
      : ChoiceTranslation(body, model, "chatcmpl-",
                          body["stream"].flag(false) ? "chat.completion.chunk" : "chat.completion"),
        logprobs_(body["logprobs"].flag(false)),
        streams_reasoning_(body["stream_reasoning"].flag(true)) {
    Completion completion = read_conversation(json, model);
    read_length(body, completion);
    if (logprobs_) completion.request.top_logprobs = body["top_logprobs"].integer(0, 0, kMaxTopLogprobs);
    generation.add(std::move(completion));
    progress_.resize(generation.sequences().size());
  }

 private:
  struct Progress {
    AnswerReader reader;
    int calls = 0;
  };

  Json choice(size_t index, const Sequence& sequence, const Sent& sent) override {
    Json message = Json::object();
    if (!sent.anything) message = {{"role", "assistant"}, {"content", ""}};
    for (const AnswerReader::News& news : progress_[index].reader.read(sequence)) add(news, progress_[index], message);
    if (message.empty()) message["content"] = "";  // its tokens may have no text yet, and clients index this
    if (!streamed() && message.contains("tool_calls") && message["content"].get_ref<std::string&>().empty())
      message["content"] = nullptr;
    Json choice{{streamed() ? "delta" : "message", std::move(message)},
                {"logprobs", logprobs_ ? logprobs(std::span(sequence.tokens).subspan(sent.tokens)) : Json()}};
    if (ends_with_calls(sequence)) choice["finish_reason"] = "tool_calls";
    return choice;
  }

  void add(const AnswerReader::News& news, Progress& progress, Json& message) const {
    if (news.part.kind == AnswerPart::kCall) {
      if (news.starts && news.part.state == AnswerPart::kBroken) return;
      Json& call = message["tool_calls"].emplace_back();
      if (news.starts)
        call = {{"id", new_item_id("call")}, {"type", "function"}, {"function", {{"name", news.part.name}}}};
      progress.calls += news.starts ? 1 : 0;
      call["index"] = progress.calls - 1;
      call["function"]["arguments"] = news.text;
    } else if (news.part.kind == AnswerPart::kReasoning && !streams_reasoning_) {
      if (news.ends) append_to(message["reasoning_content"], news.part.text);
    } else if (!news.text.empty()) {
      append_to(message[news.part.kind == AnswerPart::kText ? "content" : "reasoning_content"], news.text);
    }
  }

  [[nodiscard]] Json logprobs(std::span<const TokenScore> scores) const {
    Json content = Json::array();
    for (const TokenScore& score : scores) {
      Json& top = content.emplace_back(entry(score.token, score.logprob))["top_logprobs"] = Json::array();
      for (const auto& [token, logprob] : score.top) top.push_back(entry(token, logprob));
    }
    return {{"content", std::move(content)}};
  }

  [[nodiscard]] Json entry(int32_t token, float logprob) const {
    const std::string_view bytes = model().token_bytes(token);
    return {{"token", token_label(token)},
            {"logprob", logprob},
            {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
  }

  bool logprobs_;
  bool streams_reasoning_;
  std::vector<Progress> progress_;  // by sequence
};

}  // namespace

std::unique_ptr<Translation> read_chat(Json& body, const ServedModel& model, Generation& generation) {
  return std::make_unique<Chat>(Field(body), body, model, generation);
}

}  // namespace tandem::server::openai
