#include "engine/scheduler/sequence.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "base/clock.h"
#include "base/entropy.h"
#include "base/log.h"

namespace tandem {
namespace {

constexpr int kLongPromptTokens = 4096;
constexpr double kProgressSeconds = 5;

TokenScore score_of(const Sample& sample, int top_count) {
  TokenScore score{sample.chosen.token, sample.chosen.logprob};
  for (const TokenLogprob& token : std::span(sample.top, top_count)) score.top.emplace_back(token.token, token.logprob);
  return score;
}

}  // namespace

Sequence::Sequence(Request request, EventSink sink, CancelFlag cancel)
    : lease(std::move(request.cache_salt)),
      request_(std::move(request)),
      sink_(std::move(sink)),
      cancel_(std::move(cancel)),
      prompt_tokens_(length()),
      seeds_(request_.sampling.seed ? *request_.sampling.seed : random_bits()),
      next_to_score_(request_.score_prompt_from.value_or(prompt_tokens_)) {}

// The row of the token at p predicts the one at p + 1.
std::span<const int32_t> Sequence::skippable_tokens() const {
  return tokens().first((next_to_score_ < prompt_tokens_ ? next_to_score_ : length()) - 1);
}

bool Sequence::await_constraint(double deadline) const {
  while (awaits_constraint()) {
    if (monotonic_seconds() >= deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

bool Sequence::check_constraint() {
  if (awaits_constraint()) return false;
  if (request_.constraint && !request_.constraint->problem().empty())
    fail(request_.constraint->problem(), Finish::kRefused);
  return !finished_;
}

std::span<const uint32_t> Sequence::allowed() const {
  return request_.constraint ? request_.constraint->allowed() : std::span<const uint32_t>();
}

void Sequence::start_at(int position, int known) {
  computed = draft_record.head_position = position;
  unsettled_ = 0;
  snapshot_points = {tokens(), prompt_tokens_, known, request_.sampling.stop_token_ids};
  if (cached_tokens_) return;
  cached_tokens_ = position;
  if (prompt_tokens_ - position >= kLongPromptTokens)
    log::info("Prefill: starting on {} tokens, of which {} are cached", prompt_tokens_, position);
}

int Sequence::room_for_drafts() const {
  const int page_end = round_up(length(), kPageTokens);
  const int in_page = page_end - length() - (page_end % kSnapshotTokens == 0 ? 1 : 0);
  return std::max(std::min(in_page, request_.sampling.max_new_tokens - generated() - 1), 0);
}

SampleSpec Sequence::sampling(int ahead) {
  while (std::ssize(next_seeds_) <= ahead) next_seeds_.push_back(seeds_());
  const SamplingParams& sampling = request_.sampling;
  return {.given_token = request_.replay ? request_.replay->token(generated() + ahead) : -1,
          .temperature = sampling.temperature,
          .top_k = std::max(sampling.top_k, 0),
          .top_p = sampling.top_p,
          .min_p = sampling.min_p,
          .top_count = request_.top_logprobs,
          .seed = next_seeds_[ahead]};
}

void Sequence::add_to_batch(int first_row, Batch& batch) {
  Segment& segment =
      batch.segments.emplace_back(Segment::of(tokens(), computed, in_step, slot, lease.pages(), snapshots));
  segment.tentative = tentative_ = static_cast<int>(drafts.size()) + (lacks_mask ? 1 : 0);
  segment.unsettled = unsettled_;
  if (!drafts.empty()) {
    with_drafts_.assign(1, tokens().back());
    with_drafts_.insert(with_drafts_.end(), drafts.begin(), drafts.end());
    segment.tokens = with_drafts_;
  }
  const int last_scored = std::min(computed + in_step, prompt_tokens_ - 1);
  for (int position = next_to_score_; position <= last_scored; ++position) {
    batch.draws.push_back(
        {first_row + position - 1 - computed, {.given_token = tokens()[position], .top_count = request_.top_logprobs}});
    ++scored_in_step_;
  }
  if (!generates_in_step()) return;
  for (int ahead = 0; ahead <= std::ssize(drafts); ++ahead) {
    batch.draws.push_back({first_row + in_step - 1 + ahead, sampling(ahead), logit_edits(ahead),
                           lacks_mask || ahead > 0 ? std::span<const uint32_t>() : allowed()});
  }
  batch.lacks_masks |= lacks_mask;
}

// As if the first `ahead` drafts had been generated.
std::vector<LogitEdit> Sequence::logit_edits(int ahead) const {
  const SamplingParams& sampling = request_.sampling;
  std::map<int32_t, LogitEdit> edits;
  const auto edit_of = [&](int32_t token) -> LogitEdit& {
    return edits.try_emplace(token, LogitEdit{token, 1, 0}).first->second;
  };
  if (sampling.repetition_penalty != 1 || sampling.frequency_penalty != 0 || sampling.presence_penalty != 0) {
    std::map<int32_t, int> counts = generated_counts_;
    for (const int32_t token : std::span(drafts).first(ahead)) ++counts[token];
    for (const auto& [token, count] : counts) {
      edit_of(token) = {token, sampling.repetition_penalty,
                        -sampling.frequency_penalty * static_cast<float>(count) - sampling.presence_penalty};
    }
  }
  for (const auto& [token, bias] : sampling.logit_bias) edit_of(token).bias += bias;
  if (generated() + ahead < sampling.min_new_tokens) {
    for (const int32_t token : sampling.stop_token_ids) edit_of(token).bias = -INFINITY;
  }
  std::vector<LogitEdit> list;
  list.reserve(edits.size());
  for (const auto& [token, edit] : edits) list.push_back(edit);
  return list;
}

void Sequence::count_prefill(double seconds) {
  prefill_seconds_ += seconds;
  const int done = computed - *cached_tokens_;
  if (computed >= prompt_tokens_ || done <= 0 || prefill_seconds_ - progress_logged_ < kProgressSeconds) return;
  progress_logged_ = prefill_seconds_;
  const double rate = done / prefill_seconds_;
  log::info("Prefill: {} of {} tokens ({}%), at {:.0f} tokens/s; about {:.0f} s to go", computed, prompt_tokens_,
            int64_t{100} * computed / prompt_tokens_, rate, (prompt_tokens_ - computed) / rate);
}

void Sequence::advance(std::span<const Sample> samples, int first_draw, double seconds, const Redraw& redraw) {
  const bool generates = generates_in_step();
  const int scored = std::exchange(scored_in_step_, 0);
  const int settled = computed + rows_in_step() - tentative_;
  const std::vector<int32_t> checked = std::exchange(drafts, {});
  const int known = std::exchange(in_step, 0);
  unsettled_ = 0;
  if (std::exchange(lacks_mask, false)) return;
  computed += known;
  for (const Sample& sample : samples.first(scored)) prompt_scores_.push_back(score_of(sample, request_.top_logprobs));
  next_to_score_ += scored;
  if (generated() == 0) count_prefill(seconds);
  if (computed < length()) return;

  decode_steps_ += generated() > 0 ? 1 : 0;
  emit(generates ? &samples[scored] : nullptr);
  for (int index = 0; index < std::ssize(checked) && !is_over() && tokens().back() == checked[index]; ++index) {
    // A draft's mask can only be made once the token before it is known, so its row is sampled again.
    const int draw = scored + 1 + index;
    if (request_.constraint &&
        !(await_constraint(monotonic_seconds() + kConstraintPatienceSeconds) && check_constraint()))
      break;
    const Sample& sample = allowed().empty() ? samples[draw] : redraw(first_draw + draw, allowed());
    if (sample.chosen.token < 0) break;  // the next step meets that again
    ++computed;
    emit(&sample);
  }
  unsettled_ = computed - settled;
}

void Sequence::emit(const Sample* sample) {
  Event event{.prompt_scores = std::exchange(prompt_scores_, {}),
              .cached_tokens = *cached_tokens_,
              .prefill_seconds = prefill_seconds_,
              .decode_steps = decode_steps_};
  if (sample != nullptr) {
    const int32_t token = sample->chosen.token;
    event.token = score_of(*sample, request_.top_logprobs);
    request_.prompt.push_back(token);
    ++generated_counts_[token];
    next_seeds_.pop_front();
    if (std::ranges::count(request_.sampling.stop_token_ids, token) > 0) event.finish = Finish::kStopToken;
  }
  if (event.finish == Finish::kNotYet && generated() >= request_.sampling.max_new_tokens)
    event.finish = Finish::kLength;
  finished_ = event.finish != Finish::kNotYet;
  if (!sink_(std::move(event))) finished_ = true;
  if (request_.constraint && !finished_) request_.constraint->advance(request_.prompt.back());
}

void Sequence::fail(const std::string& reason, Finish finish) {
  if (!is_over()) sink_({.finish = finish, .error = reason});
  finished_ = true;
}

}  // namespace tandem
