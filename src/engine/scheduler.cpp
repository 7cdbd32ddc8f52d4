#include "engine/scheduler.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace tandem {
namespace {

TokenScore score_of(const Sample& sample, int ranked) {
  TokenScore score{sample.chosen.token, sample.chosen.logprob};
  for (const RankedToken& token : std::span(sample.ranked, ranked)) score.top.emplace_back(token.token, token.logprob);
  return score;
}

}  // namespace

Scheduler::Scheduler(int slots, int pages, int step_tokens)
    : step_tokens_(step_tokens), free_slots_(slots), free_pages_(pages) {
  // Stacks, so that memory in use stays as little as it can.
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
  std::iota(free_pages_.rbegin(), free_pages_.rend(), 0);
}

void Scheduler::add(Request request, EventSink sink, CancelFlag cancel) {
  auto sequence = std::make_unique<Sequence>(Sequence{std::move(request), std::move(sink), std::move(cancel)});
  sequence->prompt_tokens = sequence->length();
  sequence->next_to_score = sequence->request.score_prompt_from.value_or(sequence->prompt_tokens);
  const auto& seed = sequence->request.sampling.seed;
  sequence->seeds.seed(seed ? *seed : uint64_t{std::random_device{}()} << 32 | std::random_device{}());
  waiting_.push_back(std::move(sequence));
}

bool Scheduler::take_pages(Sequence& sequence) {
  const size_t needed = ceil_div(sequence.length(), kPageTokens) - sequence.pages.size();
  if (needed > free_pages_.size()) return false;
  sequence.pages.insert(sequence.pages.end(), free_pages_.rbegin(), free_pages_.rbegin() + needed);
  free_pages_.resize(free_pages_.size() - needed);
  return true;
}

void Scheduler::release(Sequence& sequence) {
  free_pages_.insert(free_pages_.end(), sequence.pages.rbegin(), sequence.pages.rend());
  free_slots_.push_back(std::exchange(sequence.slot, -1));
  sequence.pages.clear();
  sequence.computed = 0;
}

void Scheduler::drop_finished() {
  std::erase_if(waiting_, [](const auto& sequence) { return sequence->cancel->load(); });
  for (auto& sequence : running_) {
    if (!sequence->finished && !*sequence->cancel) continue;
    release(*sequence);
    sequence.reset();
  }
  std::erase(running_, nullptr);
}

void Scheduler::grow_running() {
  for (size_t index = 0; index < running_.size();) {
    if (take_pages(*running_[index])) {
      ++index;
      continue;
    }
    release(*running_.back());
    waiting_.push_front(std::move(running_.back()));
    running_.pop_back();
  }
}

bool Scheduler::admit_one() {
  if (waiting_.empty() || free_slots_.empty() || !take_pages(*waiting_.front())) return false;
  waiting_.front()->slot = free_slots_.back();
  free_slots_.pop_back();
  running_.push_back(std::move(waiting_.front()));
  waiting_.pop_front();
  return true;
}

// Only the newest running request can be in the middle of its prompt, so decoding ones always come first.
Batch Scheduler::next_batch() {
  drop_finished();
  grow_running();
  Batch batch;
  int rows = 0;
  for (size_t index = 0; rows < step_tokens_ && (index < running_.size() || admit_one()); ++index) {
    Sequence& sequence = *running_[index];
    sequence.in_step = std::min(sequence.length() - sequence.computed, step_tokens_ - rows);
    add_to_batch(sequence, rows, batch);
    rows += sequence.in_step;
  }
  return batch;
}

void Scheduler::add_to_batch(Sequence& sequence, int first_row, Batch& batch) {
  const Request& request = sequence.request;
  batch.segments.push_back({std::span(request.prompt).subspan(sequence.computed, sequence.in_step), sequence.computed,
                            sequence.slot, sequence.pages});
  // The row of the token at p predicts the one at p + 1.
  const int last_scored = std::min(sequence.computed + sequence.in_step, sequence.prompt_tokens - 1);
  for (int position = sequence.next_to_score; position <= last_scored; ++position) {
    batch.draws.push_back({first_row + position - 1 - sequence.computed,
                           {.given_token = request.prompt[position], .ranked = request.top_logprobs}});
    ++sequence.scored_in_step;
  }
  if (!sequence.draws_in_step()) return;
  const SamplingParams& sampling = request.sampling;
  batch.draws.push_back({first_row + sequence.in_step - 1,
                         {.temperature = sampling.temperature,
                          .top_k = std::max(sampling.top_k, 0),
                          .top_p = sampling.top_p,
                          .min_p = sampling.min_p,
                          .ranked = request.top_logprobs,
                          .seed = sequence.seeds()},
                         edits_for(sequence)});
}

std::vector<LogitEdit> Scheduler::edits_for(const Sequence& sequence) {
  const SamplingParams& sampling = sequence.request.sampling;
  std::map<int32_t, LogitEdit> edits;
  const auto edit_of = [&](int32_t token) -> LogitEdit& {
    return edits.try_emplace(token, LogitEdit{token, 1, 0}).first->second;
  };
  if (sampling.repetition_penalty != 1 || sampling.frequency_penalty != 0 || sampling.presence_penalty != 0) {
    for (const auto& [token, count] : sequence.generated_counts) {
      edit_of(token) = {token, sampling.repetition_penalty,
                        -sampling.frequency_penalty * static_cast<float>(count) - sampling.presence_penalty};
    }
  }
  for (const auto& [token, bias] : sampling.logit_bias) edit_of(token).bias += bias;
  if (sequence.generated() < sampling.min_new_tokens) {
    for (const int32_t token : sampling.stop_token_ids) edit_of(token).bias = -INFINITY;
  }
  std::vector<LogitEdit> list;
  list.reserve(edits.size());
  for (const auto& [token, edit] : edits) list.push_back(edit);
  return list;
}

void Scheduler::complete(std::span<const Sample> samples) {
  for (const auto& sequence : running_) {
    if (sequence->in_step == 0) continue;
    const size_t count = sequence->scored_in_step + (sequence->draws_in_step() ? 1 : 0);
    advance(*sequence, samples.first(count));
    samples = samples.subspan(count);
  }
  drop_finished();
}

void Scheduler::advance(Sequence& sequence, std::span<const Sample> samples) {
  Request& request = sequence.request;
  const bool drew = sequence.draws_in_step();
  const int scored = std::exchange(sequence.scored_in_step, 0);
  sequence.computed += std::exchange(sequence.in_step, 0);
  if (std::ranges::any_of(samples, [](const Sample& sample) { return sample.chosen.token < 0; })) {
    sequence.finished = true;
    sequence.sink({.finish = Finish::kFailed, .error = "the model's logits were not finite, or left no token to draw"});
    return;
  }
  for (const Sample& sample : samples.first(scored)) {
    sequence.prompt_scores.push_back(score_of(sample, request.top_logprobs));
  }
  sequence.next_to_score += scored;
  if (sequence.computed < sequence.length()) return;

  Event event{.prompt_scores = std::exchange(sequence.prompt_scores, {})};
  if (drew) {
    const int32_t token = samples.back().chosen.token;
    event.token = score_of(samples.back(), request.top_logprobs);
    request.prompt.push_back(token);
    ++sequence.generated_counts[token];
    if (std::ranges::count(request.sampling.stop_token_ids, token) > 0) event.finish = Finish::kStopToken;
  }
  if (event.finish == Finish::kNotYet && sequence.generated() >= request.sampling.max_new_tokens) {
    event.finish = Finish::kLength;
  }
  sequence.finished = event.finish != Finish::kNotYet;
  if (!sequence.sink(std::move(event))) sequence.finished = true;
}

void Scheduler::fail_all(const std::string& reason) {
  const auto fail = [&](const auto& sequence) {
    if (!sequence->cancel->exchange(true)) sequence->sink({.finish = Finish::kFailed, .error = reason});
  };
  std::ranges::for_each(running_, fail);
  std::ranges::for_each(waiting_, fail);
  drop_finished();
}

}  // namespace tandem
