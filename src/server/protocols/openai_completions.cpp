#include <algorithm>
#include <nlohmann/json.hpp>

#include "server/protocols/openai.h"

namespace tandem::server::openai {
namespace {

constexpr int kDefaultMaxTokens = 16;

size_t count_characters(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xc0) != 0x80; });
}

struct LogprobColumns {
  JsonListWriter tokens;
  JsonListWriter token_logprobs;
  JsonListWriter top_logprobs;
  JsonListWriter text_offset;
};

class Completions final : public ChoiceTranslation {
 public:
  Completions(const Field& body, const ServedModel& model, Generation& generation)
      : ChoiceTranslation(body, model, "cmpl-", "text_completion"), echo_(body["echo"].flag(false)) {
    Completion completion = default_completion(model, {.max_new_tokens = kDefaultMaxTokens});
    refuse_unsupported(body, model);
    completion.request.cache_salt = read_cache_salt(body["cache_salt"], body["extra_key"]);
    read_sampling(body, completion);
    read_length(body, completion);
    read_grammar(body, completion);
    skip_special_tokens_ = completion.output.skip_special_tokens;
    completion.reports_logprobs = logprobs_ = !body["logprobs"].is_unset();
    if (logprobs_) completion.request.top_logprobs = body["logprobs"].integer(0, 0, kMaxTopLogprobs);
    if (logprobs_ && echo_) completion.request.score_prompt_from = 1;

    for (const Field& prompt : split_prompts(body["prompt"])) {
      completion.request.prompt = read_prompt(prompt, model);
      generation.add(completion);
      const std::vector<int32_t>& kept = generation.sequences().back().prompt;
      std::string& echo = echoes_.emplace_back();
      if (!echo_ || !model.tokenizer) continue;
      const bool verbatim = prompt.is_text() && kept.size() == completion.request.prompt.size();
      echo = verbatim ? std::string(prompt.text()) : model.tokenizer->decode(kept, skip_special_tokens_);
      generation.add_items(echo.size() / sizeof(int32_t) * completion.samples);
    }
    next_offsets_.resize(generation.sequences().size());
  }

 private:
  Json choice(size_t index, const Sequence& sequence, const Sent& sent) override {
    std::string text = sent.anything ? "" : echoes_[sequence.prompt_index];
    text.append(sequence.text, sent.text_bytes);
    return {{"text", std::move(text)}, {"logprobs", logprobs_ ? logprobs(index, sequence, sent) : Json()}};
  }

  Json empty_choice(size_t /*index*/) override { return {{"text", ""}}; }

  Json logprobs(size_t index, const Sequence& sequence, const Sent& sent) {
    LogprobColumns columns;
    size_t& offset = next_offsets_[index];
    if (echo_ && !sent.anything) {
      add_prompt_rows(columns, sequence);
      offset = count_characters(echoes_[sequence.prompt_index]);
    }
    for (const TokenScore& score : std::span(sequence.tokens).subspan(sent.tokens)) {
      add_row(columns, score.token, &score, offset);
      if (!skip_special_tokens_ || !is_special(score.token))
        offset += count_characters(model().token_bytes(score.token));
    }
    return {{"tokens", columns.tokens.take()},
            {"token_logprobs", columns.token_logprobs.take()},
            {"top_logprobs", columns.top_logprobs.take()},
            {"text_offset", columns.text_offset.take()}};
  }

  void add_prompt_rows(LogprobColumns& columns, const Sequence& sequence) const {
    std::string_view rest = echoes_[sequence.prompt_index];
    size_t offset = 0;
    for (size_t i = 0; i < sequence.prompt.size(); ++i) {
      const int32_t token = sequence.prompt[i];
      const bool scored = i > 0 && i <= sequence.prompt_scores.size();  // none is after an early abort
      add_row(columns, token, scored ? &sequence.prompt_scores[i - 1] : nullptr, offset);
      // The echo holds the special tokens that the client typed, but not those that the tokenizer added.
      const std::string_view bytes = model().token_bytes(token);
      if (is_special(token) && !rest.starts_with(bytes)) continue;
      offset += count_characters(bytes);
      rest.remove_prefix(std::min(bytes.size(), rest.size()));
    }
  }

  void add_row(LogprobColumns& columns, int32_t token, const TokenScore* score, size_t offset) const {
    columns.tokens.add(token_label(token));
    columns.text_offset.add(offset);
    columns.token_logprobs.add(score != nullptr ? Json(score->logprob) : Json());
    Json top;
    if (score != nullptr) {
      top = Json::object();
      for (const auto& [other, other_logprob] : score->top) top.emplace(token_label(other), other_logprob);
    }
    columns.top_logprobs.add(top);
  }

  [[nodiscard]] bool is_special(int32_t token) const {
    return model().tokenizer && model().tokenizer->is_special(token);
  }

  bool echo_;
  bool logprobs_ = false;
  bool skip_special_tokens_ = true;
  std::vector<std::string> echoes_;   // by prompt
  std::vector<size_t> next_offsets_;  // by sequence, in characters
};

}  // namespace

std::unique_ptr<Translation> read_completion(Json& body, const ServedModel& model, Generation& generation) {
  return std::make_unique<Completions>(Field(body), model, generation);
}

}  // namespace tandem::server::openai
