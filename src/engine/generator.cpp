#include "engine/generator.h"

#include <limits>

#include "base/error.h"

namespace tandem {
namespace {

template <class T>
void require_within(const char* name, T value, T low, T high) {
  if (!(value >= low && value <= high)) fail<BadRequest>("{} must be from {} to {}, not {}", name, low, high, value);
}

}  // namespace

void validate(const Request& request, const ModelInfo& model) {
  const SamplingParams& sampling = request.sampling;
  const auto prompt_tokens = std::ssize(request.prompt);
  if (prompt_tokens == 0) fail<BadRequest>("the prompt is empty");
  if (prompt_tokens + std::max(sampling.max_new_tokens, 0) > model.context_length) {
    fail<BadRequest>("the prompt's {} tokens and {} new ones exceed the context length of {}", prompt_tokens,
                     sampling.max_new_tokens, model.context_length);
  }
  const int last_id = model.vocab_size - 1;
  for (const int32_t id : request.prompt) require_within("a token id", id, 0, last_id);
  for (const int32_t id : sampling.stop_token_ids) require_within("a stop token id", id, 0, last_id);
  for (const auto& [id, bias] : sampling.logit_bias) {
    require_within("a token id in logit_bias", id, 0, last_id);
    require_within("a value in logit_bias", bias, -1e30F, 1e30F);
  }
  require_within("the number of new tokens", sampling.max_new_tokens, 0, model.context_length);
  require_within("the least number of new tokens", sampling.min_new_tokens, 0, sampling.max_new_tokens);
  require_within("temperature", sampling.temperature, 0.0F, 1e6F);
  if (!(sampling.top_p > 0 && sampling.top_p <= 1))
    fail<BadRequest>("top_p must be above 0 and at most 1, not {}", sampling.top_p);
  require_within("top_k", sampling.top_k, -1, std::numeric_limits<int>::max());
  require_within("min_p", sampling.min_p, 0.0F, 1.0F);
  require_within("frequency_penalty", sampling.frequency_penalty, -2.0F, 2.0F);
  require_within("presence_penalty", sampling.presence_penalty, -2.0F, 2.0F);
  require_within("repetition_penalty", sampling.repetition_penalty, 1e-3F, 2.0F);
  require_within("the number of top log-probabilities", request.top_logprobs, 0,
                 std::min(kMaxTopLogprobs, model.vocab_size));
  if (request.score_prompt_from && *request.score_prompt_from < 1) {
    fail<BadRequest>("the first token of a prompt has no log-probability");
  }
}

}  // namespace tandem
