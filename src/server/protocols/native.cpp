#include "server/protocols/native.h"

#include <algorithm>
#include <chrono>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace tandem::server::native {
namespace {

constexpr std::string_view kWeightVersion = "default";

// What the client wants to hear about one prompt.
struct Report {
  std::optional<size_t> logprobs_from;  // position of the first input row, if logprobs are wanted at all
  bool top_logprobs = false;
};

Json finish_reason(const Sequence& sequence) {
  if (!sequence.ending) return nullptr;
  if (const auto* token = std::get_if<int32_t>(&*sequence.ending)) return {{"type", "stop"}, {"matched", *token}};
  if (const auto* text = std::get_if<std::string>(&*sequence.ending)) return {{"type", "stop"}, {"matched", *text}};
  if (sequence.was_aborted()) {
    return {{"type", "abort"}, {"message", "Aborted"}, {"status_code", nullptr}, {"err_type", nullptr}};
  }
  return {{"type", "length"}, {"length", sequence.tokens.size()}};
}

class Generate final : public Translation {
 public:
  Generate(const Field& body, const ServedModel& model, Generation& generation)
      : model_(model),
        streamed_(body["stream"].flag(false)),
        text_in_logprobs_(body["return_text_in_logprobs"].flag(false)) {
    refuse_unsupported(body, model);
    if (body["text"] && body["input_ids"]) fail<BadRequest>("Give text or input_ids, not both");
    if (!body["text"] && !body["input_ids"]) fail<BadRequest>("Give text or input_ids");
    const Field given = body["text"] ? body["text"] : body["input_ids"];
    const std::vector<Field> prompts = split_prompts(given);
    for (size_t i = 0; i < prompts.size(); ++i) {
      if (body["text"] && !prompts[i].is_text()) prompts[i].refuse("must be a string");
      if (body["input_ids"] && !prompts[i].is_list()) prompts[i].refuse("must be a list of token ids");
      add_prompt(body, prompts, i, generation);
    }
    as_list_ = is_batch(given) || generation.sequences().size() > 1;
  }

  [[nodiscard]] bool streamed() const override { return streamed_; }

  Json whole(std::span<const Sequence> sequences) override {
    if (!as_list_) return result(sequences.front());
    Json results = Json::array();
    for (const Sequence& sequence : sequences) results.push_back(result(sequence));
    return results;
  }

  // Each event repeats everything so far.
  std::vector<Json> events(size_t index, const Sequence& sequence, const Sent& /*sent*/) override {
    std::vector<Json> events;
    events.push_back(result(sequence));
    if (as_list_) events.back()["index"] = index;
    return events;
  }

  std::vector<Json> closing_events(std::span<const Sequence> /*sequences*/) override { return {}; }

  std::vector<Json> keep_alive_events(size_t index, const Sequence& sequence, const Sent& sent) override {
    return events(index, sequence, sent);
  }

  std::vector<Json> failure_events(const Failure& failure) override { return std::vector(1, error(failure)); }

 private:
  void add_prompt(const Field& body, std::span<const Field> prompts, size_t index, Generation& generation) {
    // These options are given once for the whole batch, or as a list with an entry for each prompt.
    const auto option = [&](std::string_view key) {
      const Field field = body[key];
      if (field.is_list() && field.size() != prompts.size()) field.refuse("must have one entry for each prompt");
      return field.item(index);
    };
    Completion completion = default_completion(model_);
    Request& request = completion.request;
    const Field params = option("sampling_params");
    refuse_unsupported(params, model_);
    read_sampling(params, completion);
    read_grammar(params, completion);
    if (params["max_new_tokens"]) completion.max_new_tokens = params["max_new_tokens"].integer(0, 0);
    if (params["max_new_tokens"].is_null()) request.sampling.max_new_tokens = kUntilContextEnds;
    request.cache_salt = read_cache_salt(option("cache_salt"), option("extra_key"));
    request.prompt = read_prompt(prompts[index], model_);

    completion.id = read_request_id(option("rid")).value_or(new_request_id());

    Report report;
    if (option("return_logprob").flag(false)) {
      const auto length = static_cast<int>(request.prompt.size());
      const int start = option("logprob_start_len").integer(-1, -1, length);
      report.logprobs_from = start == -1 ? std::max(length - 1, 0) : start;
      // The first row is never scored, wherever it lies.
      request.score_prompt_from = *report.logprobs_from + 1;
      request.top_logprobs = option("top_logprobs_num").integer(0, 0, kMaxTopLogprobs);
      completion.reports_logprobs = true;
      report.top_logprobs = request.top_logprobs > 0;
    }
    reports_.push_back(report);
    generation.add(std::move(completion));
  }

  [[nodiscard]] Json result(const Sequence& sequence) const {
    const Report& report = reports_[sequence.prompt_index];
    Json meta{{"id", sequence.id},
              {"finish_reason", finish_reason(sequence)},
              {"prompt_tokens", sequence.prompt.size()},
              {"completion_tokens", sequence.tokens.size()},
              {"cached_tokens", sequence.cached_tokens},
              {"weight_version", kWeightVersion}};
    if (sequence.ending) {
      meta["spec_verify_ct"] = sequence.decode_steps;
      meta["e2e_latency"] = std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
    }
    if (report.logprobs_from && (sequence.times || sequence.ending)) {
      // A truncated prompt may end before the first row.
      const auto reported = std::span(sequence.prompt).subspan(std::min(*report.logprobs_from, sequence.prompt.size()));
      const auto unscored = reported.first(reported.size() - sequence.prompt_scores.size());
      add_rows(meta, "input", unscored, sequence.prompt_scores, report.top_logprobs);
      add_rows(meta, "output", {}, sequence.tokens, report.top_logprobs);
    }
    Json ids = Json::array();
    for (const TokenScore& score : sequence.tokens) ids.push_back(score.token);
    return {{"text", sequence.text}, {"output_ids", std::move(ids)}, {"meta_info", std::move(meta)}};
  }

  void add_rows(Json& meta, const std::string& side, std::span<const int32_t> unscored,
                std::span<const TokenScore> scores, bool with_top) const {
    JsonListWriter rows;
    JsonListWriter top_rows;
    for (const int32_t token : unscored) {
      rows.add(row(nullptr, token));
      top_rows.add(nullptr);
    }
    for (const TokenScore& score : scores) {
      rows.add(row(score.logprob, score.token));
      Json top = Json::array();
      for (const auto& [token, logprob] : score.top) top.push_back(row(logprob, token));
      top_rows.add(top);
    }
    meta[side + "_token_logprobs"] = rows.take();
    if (with_top) meta[side + "_top_logprobs"] = top_rows.take();
  }

  [[nodiscard]] Json row(Json logprob, int32_t token) const {
    return Json::array({std::move(logprob), token, text_in_logprobs_ ? Json(model_.token_bytes(token)) : Json()});
  }

  const ServedModel& model_;
  bool streamed_;
  bool text_in_logprobs_;
  bool as_list_ = false;
  std::vector<Report> reports_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace

std::unique_ptr<Translation> read_generate(Json& body, const ServedModel& model, Generation& generation) {
  return std::make_unique<Generate>(Field(body), model, generation);
}

Json model_info(const ServedModel& model) {
  const ModelInfo& info = model.generator->info();
  return {{"model_path", model.model_path},
          {"tokenizer_path", model.tokenizer_path},
          {"is_generation", true},
          {"preferred_sampling_params", model.preferred_sampling ? *model.preferred_sampling : Json()},
          {"weight_version", kWeightVersion},
          {"has_image_understanding", false},
          {"has_audio_understanding", false},
          {"model_type", info.model_type},
          {"architectures", Json::array({info.architecture})}};
}

Json error(const Failure& failure) {
  std::string message = failure.message;
  if (failure.overflow && failure.overflow->new_tokens == 0) {
    message = fmt::format("The input ({} tokens) is longer than the model's context length ({} tokens). {}",
                          failure.overflow->prompt_tokens, failure.overflow->context, kOverflowRemedy);
  }
  return {{"error", {{"message", std::move(message)}}}};
}

}  // namespace tandem::server::native
