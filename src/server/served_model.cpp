#include "server/served_model.h"

#include <algorithm>

#include "base/error.h"

namespace tandem::server {

const Tokenizer& ServedModel::require_tokenizer() const {
  if (!tokenizer) {
    fail<BadRequest>(
        "This request needs a tokenizer, and the server has none. Send token ids, or set --tokenizer-path");
  }
  return *tokenizer;
}

std::vector<int32_t> ServedModel::all_end_tokens() const {
  const ModelInfo& info = generator->info();
  std::vector<int32_t> all = info.eos_token_ids;
  for (const int32_t token : end_tokens) {
    if (token < info.vocab_size && std::ranges::count(all, token) == 0) all.push_back(token);
  }
  return all;
}

GrammarVocabulary ServedModel::grammar_vocabulary() const {
  if (all_end_tokens().empty()) fail<BadRequest>("this model has no token with which to end");
  return {require_tokenizer(), generator->info().vocab_size, markup.tokens(require_tokenizer()), all_end_tokens()};
}

std::string_view ServedModel::token_bytes(int32_t token) const { return tokenizer ? tokenizer->bytes(token) : ""; }

SamplingParams read_sampling_defaults(const Config& config) {
  SamplingParams sampling;
  const auto read = [&](std::string_view key, float& value, double min, double max) {
    const double number = config.number(key, value);
    if (number < min || number > max) {
      config.refuse(key,
                    fmt::format("must be from {} to {}. Correct it, or pass --sampling-defaults openai", min, max));
    }
    value = static_cast<float>(number);
  };
  read("temperature", sampling.temperature, 0, 100);
  read("top_p", sampling.top_p, 1e-6, 1);
  read("min_p", sampling.min_p, 0, 1);
  read("repetition_penalty", sampling.repetition_penalty, 1e-3, 2);
  if (const int top_k = config.integer("top_k", -1, INT32_MAX, 0); top_k > 0) sampling.top_k = top_k;
  return sampling;
}

}  // namespace tandem::server
