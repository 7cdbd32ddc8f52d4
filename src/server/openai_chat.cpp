#include <nlohmann/json.hpp>

#include "base/error.h"
#include "server/openai.h"

namespace tandem::server::openai {
namespace {

// Takes out of the request what the chat format must not show to the model.
void prepare_for_template(Json& body) {
  const Field choice = Field(body)["tool_choice"];
  const std::string_view mode = choice.is_text() ? choice.text() : "";
  if (!choice.is_unset() && mode != "auto" && mode != "none") choice.refuse(R"(supports only "auto" and "none")");
  if (mode == "none") body["tools"] = nullptr;
  body["response_format"] = nullptr;
}

class Chat final : public ChoiceTranslation {
 public:
  Chat(const Field& body, Json& json, const ServedModel& model, Generation& generation)
      : ChoiceTranslation(body, model, "chatcmpl-",
                          body["stream"].flag(false) ? "chat.completion.chunk" : "chat.completion"),
        logprobs_(body["logprobs"].flag(false)) {
    const Tokenizer& tokenizer = model.require_tokenizer();
    if (!model.chat_format) {
      fail<BadRequest>("This model has no chat template. Use /v1/completions, or start with --chat-template");
    }
    prepare_for_template(json);

    Completion completion{.request = {.sampling = model.chat_defaults}};
    completion.request.sampling.max_new_tokens = kUntilContextEnds;
    // Models mark their tool calls with special tokens, and the client needs to see them.
    completion.output.skip_special_tokens = body["tools"].is_unset();
    read_options(body, completion);
    if (logprobs_) completion.request.top_logprobs = body["top_logprobs"].integer(0, 0, kMaxTopLogprobs);
    completion.request.prompt = tokenizer.encode(model.chat_format->render(json), /*add_special_tokens=*/false);
    generation.add(std::move(completion));
  }

 private:
  Json choice(size_t /*index*/, const Sequence& sequence, const Sent& sent) override {
    Json message = Json::object();
    if (!sent.anything) message["role"] = "assistant";
    message["content"] = sequence.text.substr(sent.text_bytes);
    return {{streamed() ? "delta" : "message", std::move(message)},
            {"logprobs", logprobs_ ? logprobs(std::span(sequence.tokens).subspan(sent.tokens)) : Json()}};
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
};

}  // namespace

std::unique_ptr<Translation> read_chat(Json& body, const ServedModel& model, Generation& generation) {
  return std::make_unique<Chat>(Field(body), body, model, generation);
}

}  // namespace tandem::server::openai
