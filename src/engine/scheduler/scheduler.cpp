#include "engine/scheduler/scheduler.h"

#include <algorithm>
#include <numeric>
#include <thread>
#include <utility>

#include "base/clock.h"

namespace tandem {
namespace {

constexpr int64_t kTurnOfPreempted = -1;
constexpr int kMostPassedOver = 64;  // bounds the search of a long queue
constexpr double kConstraintPatienceSeconds = 0.002;
constexpr double kPatienceBeforeRedoingSeconds = 0.05;

bool await_constraint(const Sequence& sequence, double deadline) {
  while (sequence.awaits_constraint()) {
    if (monotonic_seconds() >= deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

}  // namespace

Scheduler::Scheduler(const MemoryPlan& plan, int step_tokens)
    : step_tokens_(step_tokens),
      resumes_cheaply_(plan.prefixes.enabled),
      cache_(plan.pages, plan.prefixes),
      free_slots_(plan.slots) {
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
}

void Scheduler::add(Request request, EventSink sink, CancelFlag cancel) {
  const int64_t turn = turn_ + 1 + request.place_in_batch;
  waiting_.emplace(turn, std::make_unique<Sequence>(std::move(request), std::move(sink), std::move(cancel)));
}

void Scheduler::release(Sequence& sequence) {
  for (const SnapshotOrder& order : std::exchange(sequence.snapshots, {})) cache_.drop_snapshot(order.snapshot);
  cache_.release(sequence.lease);
  free_slots_.push_back(std::exchange(sequence.slot, -1));
}

void Scheduler::preempt(std::unique_ptr<Sequence> sequence) {
  release(*sequence);
  sequence->in_step = 0;
  sequence->lacks_mask = false;
  waiting_.emplace_hint(waiting_.begin(), kTurnOfPreempted, std::move(sequence));
}

void Scheduler::drop_finished() {
  std::erase_if(waiting_, [](const auto& entry) { return entry.second->is_over(); });
  for (auto& sequence : running_) {
    if (!sequence->is_over()) continue;
    release(*sequence);
    sequence.reset();
  }
  std::erase(running_, nullptr);
}

// A mask is usually made while its step runs. If it is late the step's state cannot be taken back, and the sequence
// must resume from the prefix cache. Where that would cost much or happen often, the mask comes first.
void Scheduler::await_constraints() {
  const double deadline = monotonic_seconds() + kConstraintPatienceSeconds;
  for (const auto& sequence : running_) {
    const bool runs_ahead = resumes_cheaply_ && !sequence->has_slow_masks;
    sequence->lacks_mask = runs_ahead && sequence->awaits_constraint();
    if (!runs_ahead && (!sequence->sits_out || running_.size() == 1)) await_constraint(*sequence, deadline);
    sequence->sits_out = !sequence->lacks_mask && !sequence->check_constraint();
  }
}

void Scheduler::add_masks(Batch& batch) {
  const double start = monotonic_seconds();
  size_t draws = 0;
  for (const auto& sequence : running_) {
    if (sequence->in_step == 0) continue;
    draws += sequence->draws_in_step();
    if (!sequence->lacks_mask) continue;
    sequence->has_slow_masks = !await_constraint(*sequence, start + kConstraintPatienceSeconds);
    await_constraint(*sequence, start + kPatienceBeforeRedoingSeconds);
    sequence->lacks_mask = !sequence->check_constraint();
    if (!sequence->lacks_mask) batch.draws[draws - 1].allowed = sequence->allowed();
  }
  batch.lacks_masks = false;
}

void Scheduler::grow_running(Batch& batch) {
  for (size_t index = 0; index < running_.size();) {
    if (cache_.grow(running_[index]->lease, running_[index]->length(), batch.moves)) {
      ++index;
      continue;
    }
    preempt(std::move(running_.back()));
    running_.pop_back();
  }
}

bool Scheduler::is_being_computed(const std::string& salt, std::span<const int32_t> prefix) const {
  return std::ranges::any_of(running_, [&](const auto& other) {
    return other->lease.salt() == salt && other->computed < std::ssize(prefix) &&
           other->length() >= std::ssize(prefix) && std::ranges::equal(prefix, other->tokens().first(prefix.size()));
  });
}

// One that lacks pages holds up those behind it, or it might never get them.
void Scheduler::admit_waiting(Batch& batch) {
  int passed_over = 0;
  for (auto next = waiting_.begin(); next != waiting_.end() && !free_slots_.empty() && passed_over < kMostPassedOver;) {
    Sequence& sequence = *next->second;
    sequence.sits_out = !sequence.check_constraint();
    if (sequence.sits_out) {
      ++next;
      continue;
    }
    const std::span<const int32_t> skippable = sequence.skippable_tokens();
    const int reused = cache_.reusable(sequence.lease, skippable);
    if (const int more = reused + cache_.stride(); more > reused && more <= std::ssize(skippable) &&
                                                   is_being_computed(sequence.lease.salt(), skippable.first(more))) {
      ++passed_over;
      ++next;
      continue;
    }
    if (!cache_.acquire(sequence.lease, skippable.first(reused), sequence.length(), free_slots_.back(), batch.moves))
      return;
    sequence.slot = free_slots_.back();
    free_slots_.pop_back();
    sequence.start_at(reused);
    turn_ = std::max(turn_, next->first);
    running_.push_back(std::move(next->second));
    next = waiting_.erase(next);
  }
}

// Sequences that decode come first. Of what is left, the oldest prompt gets half, so that it never starves, and the
// rest goes to the shortest. A step that several share is kept short.
void Scheduler::share_out_tokens() {
  int left = step_tokens_;
  const auto give = [&](Sequence& sequence, int most) {
    const int count = std::min({sequence.tokens_left(), most, left});
    sequence.in_step += count;
    left -= count;
  };
  StepLoad decoding;
  std::vector<Sequence*> prompts;
  int furthest = 0;
  for (const auto& sequence : running_) {
    if (sequence->sits_out) continue;
    if (sequence->tokens_left() == 1) {
      give(*sequence, 1);
      decoding.add(sequence->computed, 1);
    } else {
      prompts.push_back(sequence.get());
      furthest = std::max(furthest, sequence->computed);
    }
  }
  if (prompts.empty()) return;
  if (running_.size() > 1) left = std::min(left, pace_.tokens_beside(decoding, furthest));
  give(*prompts.front(), ceil_div(left, 2));
  std::ranges::stable_sort(prompts, {}, &Sequence::tokens_left);
  for (Sequence* prompt : prompts) give(*prompt, left);
}

// Reserves from the end backwards: if snapshots run out, the latest positions save the most prefill.
void Scheduler::order_snapshots(Sequence& sequence) {
  const int end = sequence.computed + sequence.in_step;
  for (int tokens = end - end % kSnapshotTokens; tokens > sequence.computed; tokens -= kSnapshotTokens) {
    const std::optional<int> snapshot = cache_.reserve_snapshot();
    if (!snapshot) return;
    sequence.snapshots.insert(sequence.snapshots.begin(), {tokens, *snapshot});
  }
}

Batch Scheduler::next_batch() {
  Batch batch{.moves = std::exchange(postponed_moves_, {})};
  await_constraints();
  drop_finished();
  grow_running(batch);
  admit_waiting(batch);
  share_out_tokens();
  int rows = 0;
  for (const auto& sequence : running_) {
    if (sequence->in_step == 0) continue;
    order_snapshots(*sequence);
    sequence->add_to_batch(rows, batch);
    rows += sequence->in_step;
  }
  if (batch.lacks_masks && batch.draws.size() > kSampledRows) add_masks(batch);
  if (batch.segments.empty()) postponed_moves_ = std::exchange(batch.moves, {});
  if (running_.size() == 1) batch.unwanted = &running_.front()->cancelled();
  return batch;
}

void Scheduler::publish(Sequence& sequence) {
  cache_.publish(sequence.lease, sequence.tokens().first(sequence.computed + sequence.in_step));
  for (const SnapshotOrder& order : std::exchange(sequence.snapshots, {})) {
    cache_.keep_snapshot(order.snapshot, sequence.lease, order.tokens);
  }
}

void Scheduler::complete(std::span<const Sample> samples, double seconds) {
  StepLoad load;
  for (auto& sequence : running_) {
    if (sequence->in_step == 0) continue;
    const std::span<const Sample> own = samples.first(sequence->draws_in_step());
    samples = samples.subspan(own.size());
    if (sequence->is_over()) continue;  // the step may have been abandoned
    load.add(sequence->computed, sequence->in_step);
    if (sequence->lacks_mask) {
      preempt(std::move(sequence));
    } else if (std::ranges::any_of(own, [](const Sample& sample) { return sample.chosen.token < 0; })) {
      sequence->fail("the model's logits were not finite, or left no token to draw");
    } else {
      publish(*sequence);
      sequence->advance(own, seconds);
    }
  }
  std::erase(running_, nullptr);
  if (load.tokens > 0) pace_.record(load, seconds);
  drop_finished();
}

void Scheduler::fail_all(const std::string& reason) {
  for (const auto& sequence : running_) sequence->fail(reason);
  for (const auto& [turn, sequence] : waiting_) sequence->fail(reason);
  drop_finished();
}

void Scheduler::flush_cache() {
  drop_finished();
  cache_.flush();
}

}  // namespace tandem
