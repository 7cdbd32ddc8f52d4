#include "server/completion.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>

#include "base/error.h"
#include "chat/grammar/answer_grammar.h"
#include "server/protocols/form.h"

namespace tandem::server {
namespace {

constexpr std::array kUnsupportedFields{
    // Other servers' ways to constrain the output
    "structural_tag", "grammar", "guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs",
    // Other ways to choose or to stop
    "stop_regex", "custom_logit_processor", "use_beam_search", "bad_words", "allowed_token_ids",
    "include_stop_str_in_output",
    // Other inputs
    "lora_path", "image_data", "audio_data", "video_data", "input_embeds", "prompt_embeds", "session_params", "suffix",
    "truncate_prompt_tokens", "chat_template", "functions", "web_search_options",
    // Other outputs
    "token_ids_logprob", "prompt_logprobs", "return_hidden_states", "return_routed_experts", "audio"};

constexpr auto kPreferredFields = std::to_array<std::string_view>({"temperature",
                                                                   "top_p",
                                                                   "top_k",
                                                                   "min_p",
                                                                   "frequency_penalty",
                                                                   "presence_penalty",
                                                                   "repetition_penalty",
                                                                   "seed",
                                                                   "sampling_seed",
                                                                   "logit_bias",
                                                                   "stop",
                                                                   "stop_token_ids",
                                                                   "ignore_eos",
                                                                   "no_stop_trim",
                                                                   "skip_special_tokens",
                                                                   "spaces_between_special_tokens",
                                                                   "max_new_tokens",
                                                                   "max_tokens",
                                                                   "min_new_tokens",
                                                                   "min_tokens"});

std::vector<std::pair<int32_t, float>> read_logit_bias(const Field& field) {
  std::vector<std::pair<int32_t, float>> biases;
  for (const auto& [key, bias] : field.members()) {
    int32_t token = 0;
    const auto [end, error] = std::from_chars(key.begin(), key.end(), token);
    if (error != std::errc() || end != key.end()) bias.refuse("is not a token id");
    biases.emplace_back(token, bias.number(0));
  }
  return biases;
}

std::vector<std::string> read_stop_strings(const Field& field) {
  if (field.size() > kMaxStopStrings) field.refuse(fmt::format("may hold at most {} strings", kMaxStopStrings));
  std::vector<std::string> stops;
  for (size_t i = 0; i < field.size(); ++i) {
    if (const std::string_view stop = field.item(i).text(); !stop.empty()) stops.emplace_back(stop);
  }
  return stops;
}

}  // namespace

void read_sampling(const Field& options, Completion& completion) {
  SamplingParams& sampling = completion.request.sampling;
  sampling.temperature = options["temperature"].number(sampling.temperature);
  sampling.top_p = options["top_p"].number(sampling.top_p);
  sampling.top_k = options["top_k"].integer(sampling.top_k, -1);
  if (sampling.top_k == 0) sampling.top_k = -1;
  sampling.min_p = options["min_p"].number(sampling.min_p);
  sampling.frequency_penalty = options["frequency_penalty"].number(sampling.frequency_penalty);
  sampling.presence_penalty = options["presence_penalty"].number(sampling.presence_penalty);
  sampling.repetition_penalty = options["repetition_penalty"].number(sampling.repetition_penalty);
  for (const char* key : {"seed", "sampling_seed"}) {
    if (options[key]) sampling.seed = options[key].bits();
  }
  if (options["stop_token_ids"]) sampling.stop_token_ids = options["stop_token_ids"].integers();
  if (options["logit_bias"]) sampling.logit_bias = read_logit_bias(options["logit_bias"]);
  for (const char* key : {"min_tokens", "min_new_tokens"})
    sampling.min_new_tokens = options[key].integer(sampling.min_new_tokens, 0);

  completion.samples = options["n"].integer(1, 1, kMaxSequences);
  completion.ignore_eos = options["ignore_eos"].flag(completion.ignore_eos);

  OutputOptions& output = completion.output;
  if (options["stop"]) output.stop = read_stop_strings(options["stop"]);
  output.no_stop_trim = options["no_stop_trim"].flag(output.no_stop_trim);
  output.skip_special_tokens = options["skip_special_tokens"].flag(output.skip_special_tokens);
}

Completion default_completion(const ServedModel& model, const SamplingParams& sampling) {
  Completion completion{.request = {.sampling = sampling}};
  if (!model.preferred_sampling) return completion;
  const Field preferred(*model.preferred_sampling);
  read_sampling(preferred, completion);
  for (const char* key : {"max_tokens", "max_new_tokens"})
    completion.request.sampling.max_new_tokens = preferred[key].integer(completion.request.sampling.max_new_tokens, 1);
  return completion;
}

void check_preferred_sampling(const ServedModel& model) try {
  if (!model.preferred_sampling) return;
  for (const auto& [key, value] : Field(*model.preferred_sampling).members()) {
    if (std::ranges::find(kPreferredFields, key) == kPreferredFields.end())
      fail<BadRequest>("{:.40} cannot be a default; use {}", key, fmt::join(kPreferredFields, ", "));
  }
  Completion completion = default_completion(model, {.max_new_tokens = kUntilContextEnds - 1});
  completion.request.prompt = {0};
  ModelInfo limits = model.generator ? model.generator->info() : ModelInfo{.vocab_size = INT_MAX};
  limits.context_length = INT_MAX;
  validate(completion.request, limits);
} catch (const BadRequest& error) {
  fail("--preferred-sampling-params: {}", error.what());
}

std::string read_cache_salt(const Field& cache_salt, const Field& extra_key) {
  constexpr size_t kMaxBytes = 1024;
  for (const Field& field : {cache_salt, extra_key}) {
    if (field.text().size() > kMaxBytes) field.refuse(fmt::format("passes {} bytes", kMaxBytes));
  }
  if (cache_salt.text().empty() && extra_key.text().empty()) return {};
  return fmt::format("{}:{}{}", cache_salt.text().size(), cache_salt.text(), extra_key.text());
}

void read_grammar(const Field& options, Completion& completion) {
  if (auto form = read_form(options)) {
    completion.grammar = {answer_grammar::after_reasoning({}, ReasoningStart::kOver, std::move(form->format)),
                          form->exact};
  }
}

std::optional<std::string> read_request_id(const Field& id) {
  constexpr size_t kMaxBytes = 256;
  if (id.text().size() > kMaxBytes) id.refuse(fmt::format("passes {} bytes", kMaxBytes));
  return id ? std::optional<std::string>(id.text()) : std::nullopt;
}

void refuse_unsupported(const Field& object, const ServedModel& model) {
  for (const char* key : kUnsupportedFields) {
    if (const Field field = object[key]; !field.is_unset()) field.refuse("is not supported. Leave it out");
  }
  if (object["best_of"].integer(1, 1) > object["n"].integer(1, 1, kMaxSequences))
    object["best_of"].refuse("above n is not supported");
  if (object["model"].text().starts_with(model.name + ':'))
    object["model"].refuse("names a LoRA adapter, and those are not supported");
}

bool is_batch(const Field& prompts) {
  return prompts.is_list() && (prompts.item(0).is_list() || prompts.item(0).is_text());
}

std::vector<Field> split_prompts(const Field& prompts) {
  if (!prompts) prompts.refuse("is required");
  if (!is_batch(prompts)) return {prompts};
  if (prompts.size() > kMaxSequences) prompts.refuse(fmt::format("may hold at most {} prompts", kMaxSequences));
  return prompts.items();
}

std::vector<int32_t> read_prompt(const Field& prompt, const ServedModel& model) {
  if (prompt.is_text()) return model.require_tokenizer().encode(prompt.text(), /*add_special_tokens=*/true);
  if (!prompt.is_list()) prompt.refuse("must be a string or a list of token ids");
  return prompt.integers();
}

}  // namespace tandem::server
