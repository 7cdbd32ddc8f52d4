#include "engine/scheduler/scheduler.h"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <utility>

#include "base/clock.h"

namespace tandem {
namespace {

constexpr int64_t kTurnOfPreempted = -1;
constexpr int kMostPassedOver = 64;  // bounds the search of a long queue
// Of a slice's time. Streams then keep over a quarter of their speed, and the prompt over two thirds of its own.
constexpr double kSharedPerSlice = 0.39;

// The oldest prompt gets half of the tokens, so that it never starves, and the rest goes to the shortest.
void give_tokens(std::vector<Sequence*> prompts, int tokens) {
  if (prompts.empty()) return;
  const auto give = [&](Sequence& sequence, int most) {
    const int count = std::min(sequence.tokens_left(), most);
    sequence.in_step += count;
    tokens -= count;
  };
  give(*prompts.front(), ceil_div(tokens, 2));
  std::ranges::stable_sort(prompts, {}, &Sequence::tokens_left);
  for (Sequence* prompt : prompts) give(*prompt, tokens);
}

}  // namespace

Scheduler::Scheduler(const MemoryPlan& plan, int step_tokens)
    : step_tokens_(step_tokens),
      saves_sparsely_(plan.prefixes.recurrent),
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
  sequence->drafts.clear();
  waiting_.emplace_hint(waiting_.begin(), kTurnOfPreempted, std::move(sequence));
}

void Scheduler::drop_finished() {
  std::erase_if(waiting_, [](const auto& entry) { return entry.second->is_over(); });
  if (std::ranges::none_of(running_, [](const auto& sequence) { return sequence->paused && !sequence->is_over(); }))
    paused_.reset();
  for (auto& sequence : running_) {
    if (!sequence->is_over() || (paused_ && sequence->paused)) continue;
    if (on_end_ && !sequence->is_spoilt) on_end_(*sequence);
    release(*sequence);
    sequence.reset();
  }
  std::erase(running_, nullptr);
}

// A mask is usually made while its step runs. If it is late, the sequence's rows are taken back. Where that would
// happen often, or the step takes a snapshot, the mask comes first.
void Scheduler::await_constraints() {
  const double deadline = monotonic_seconds() + kConstraintPatienceSeconds;
  for (const auto& sequence : running_) {
    if (sequence->paused) continue;
    const bool runs_ahead = !sequence->has_slow_masks && sequence->length() % kSnapshotTokens != 0;
    sequence->lacks_mask = runs_ahead && sequence->awaits_constraint();
    if (!runs_ahead && (!sequence->sits_out || running_.size() == 1))
      std::ignore = sequence->await_constraint(deadline);
    sequence->sits_out = !sequence->lacks_mask && !sequence->check_constraint();
  }
}

void Scheduler::add_masks(Batch& batch) {
  const double start = monotonic_seconds();
  size_t draws = 0;
  for (const auto& sequence : running_) {
    if (sequence->in_step == 0 || sequence->paused) continue;
    draws += sequence->draws_in_step();
    if (!sequence->lacks_mask) continue;
    sequence->has_slow_masks = !sequence->await_constraint(start + kConstraintPatienceSeconds);
    sequence->lacks_mask = !sequence->check_constraint();
    if (!sequence->lacks_mask) batch.draws[draws - 1 - sequence->drafts.size()].allowed = sequence->allowed();
  }
  batch.lacks_masks = false;
}

void Scheduler::grow_running(Batch& batch) {
  for (size_t index = 0; index < running_.size();) {
    if (cache_.grow(running_[index]->lease, running_[index]->length(), batch.moves)) {
      ++index;
      continue;
    }
    // A paused sequence has all its pages, so this finds the one that lacks some at the latest.
    const auto newest =
        std::find_if(running_.rbegin(), running_.rend(), [](const auto& each) { return !each->paused; });
    preempt(std::move(*newest));
    std::erase(running_, nullptr);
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
    const int known = cache_.known(sequence.lease, skippable);
    const auto is_coming = [&](int length) {
      return length > reused && length <= std::ssize(skippable) &&
             is_being_computed(sequence.lease.salt(), skippable.first(length));
    };
    if (is_coming(known) || is_coming(known + cache_.stride())) {
      ++passed_over;
      ++next;
      continue;
    }
    if (!cache_.acquire(sequence.lease, skippable.first(reused), sequence.length(), free_slots_.back(), batch.moves))
      return;
    sequence.slot = free_slots_.back();
    free_slots_.pop_back();
    sequence.start_at(reused, known);
    turn_ = std::max(turn_, next->first);
    running_.push_back(std::move(next->second));
    next = waiting_.erase(next);
  }
}

// Says whether it has made a long step. While one is paused and due, it gives no tokens.
bool Scheduler::share_out_tokens() {
  const int most_shared = std::min(step_tokens_, kSharedStepTokens);
  std::vector<Sequence*> streams;
  std::vector<Sequence*> prompts;
  std::vector<Sequence*> short_prompts;
  int short_tokens = 0;
  int furthest = 0;
  for (const auto& sequence : running_) {
    if (sequence->sits_out || sequence->paused) continue;
    const int left = sequence->tokens_left();
    (left == 1 ? streams : prompts).push_back(sequence.get());
    if (left == 1 || left > most_shared) continue;
    short_prompts.push_back(sequence.get());
    short_tokens += left;
    furthest = std::max(furthest, sequence->computed);
  }
  // Many short prompts are as good as a long one. A lone one holds up no one, and a long step can be abandoned.
  if (!paused_ && (short_tokens > most_shared || running_.size() == 1)) short_prompts.clear();
  std::erase_if(prompts, [&](Sequence* prompt) { return std::ranges::count(short_prompts, prompt) > 0; });
  const bool can_share = !streams.empty() || !short_prompts.empty();
  if ((paused_ || !prompts.empty()) && (!can_share || shared_seconds_ <= 0)) {
    if (!paused_) give_tokens(prompts, step_tokens_);
    return true;
  }

  StepLoad load;
  for (Sequence* stream : streams | std::views::take(most_shared)) load.add(stream->computed, stream->in_step = 1);
  give_tokens(short_prompts,
              std::min(most_shared - static_cast<int>(load.tokens), pace_.tokens_beside(load, furthest)));
  return false;
}

// A step with drafts keeps all its logits, as a mask may need them. Beside a prompt, drafts would gain little.
void Scheduler::fit_drafts() {
  int room = std::min(kSampledRows, step_tokens_);
  for (const auto& sequence : running_) {
    if (!sequence->paused) room -= sequence->in_step > 1 ? kSampledRows : sequence->in_step;
  }
  for (const auto& sequence : running_) {
    if (sequence->in_step == 0 || sequence->paused) continue;
    sequence->drafts.resize(
        std::clamp(std::min(room, sequence->room_for_drafts()), 0, static_cast<int>(sequence->drafts.size())));
    room -= static_cast<int>(sequence->drafts.size());
  }
}

bool Scheduler::others_wait() const {
  return (!waiting_.empty() && !free_slots_.empty()) || std::ranges::any_of(running_, [](const auto& sequence) {
           return sequence->in_step == 0 && sequence->tokens_left() <= kSharedStepTokens;
         });
}

void Scheduler::pause(Batch batch, double seconds) {
  for (const auto& sequence : running_) sequence->paused = sequence->in_step > 0;
  long_step_seconds_ += seconds;
  shared_seconds_ = kSharedPerSlice * seconds;
  paused_ = std::move(batch);
  drop_finished();
}

Batch Scheduler::resume(std::vector<StateMove> moves) {
  for (const auto& sequence : running_) sequence->paused = false;
  Batch batch = *std::exchange(paused_, std::nullopt);
  batch.moves = std::move(moves);
  batch.resumes = true;
  return batch;
}

// Reserves from the end backwards: if snapshots run out, the latest positions save the most prefill.
void Scheduler::order_snapshots(Sequence& sequence) {
  const int end = sequence.computed + sequence.in_step;
  for (int tokens = end - end % kSnapshotTokens; tokens > sequence.computed; tokens -= kSnapshotTokens) {
    if (saves_sparsely_ && !sequence.snapshot_points.is_wanted(tokens)) continue;
    const std::optional<int> snapshot = cache_.reserve_snapshot();
    if (!snapshot) return;
    sequence.snapshots.insert(sequence.snapshots.begin(),
                              {tokens, *snapshot, sequence.snapshot_points.is_branch(tokens)});
  }
}

Batch Scheduler::next_batch() {
  Batch batch{.moves = std::exchange(postponed_moves_, {})};
  await_constraints();
  drop_finished();
  grow_running(batch);
  admit_waiting(batch);
  in_long_step_ = share_out_tokens();
  if (in_long_step_ && paused_) return resume(std::move(batch.moves));
  fit_drafts();
  int rows = 0;
  for (const auto& sequence : running_) {
    if (sequence->in_step == 0 || sequence->paused) continue;
    order_snapshots(*sequence);
    sequence->add_to_batch(rows, batch);
    rows += sequence->rows_in_step();
  }
  if (batch.lacks_masks && batch.draws.size() > kSampledRows) add_masks(batch);
  if (batch.segments.empty()) postponed_moves_ = std::exchange(batch.moves, {});
  batch.long_step_follows = std::ranges::any_of(
      running_, [](const auto& sequence) { return sequence->paused || sequence->tokens_left() > kSharedStepTokens; });
  if (!in_long_step_) return batch;
  long_step_seconds_ = 0;
  batch.unwanted = [this] {
    return std::ranges::all_of(running_, [](const auto& each) { return each->in_step == 0 || each->is_over(); });
  };
  return batch;
}

void Scheduler::publish(Sequence& sequence) {
  cache_.publish(sequence.lease, sequence.tokens().first(sequence.computed));
  for (const SnapshotOrder& order : std::exchange(sequence.snapshots, {})) cache_.keep_snapshot(order, sequence.lease);
}

void Scheduler::complete(std::span<const Sample> samples, double seconds, const AfterStep& after) {
  shared_seconds_ = in_long_step_ ? kSharedPerSlice * seconds : shared_seconds_ - seconds;
  if (in_long_step_) seconds += long_step_seconds_;
  StepLoad load;
  std::vector<SteppedRows> stepped;
  int rows = 0;
  int draws = 0;
  for (auto& sequence : running_) {
    if (sequence->in_step == 0 || sequence->paused) continue;
    const int drafts = static_cast<int>(sequence->drafts.size());
    SteppedRows own{sequence.get(), rows, sequence->computed, sequence->rows_in_step(), drafts, 0};
    const int first_draw = std::exchange(draws, draws + sequence->draws_in_step());
    rows += own.rows;
    if (sequence->is_over()) continue;  // the step may have been abandoned
    load.add(own.position, own.rows);
    const std::span<const Sample> drawn = samples.subspan(first_draw, draws - first_draw);
    const auto is_missing = [](const Sample& sample) { return sample.chosen.token < 0; };
    if (!sequence->lacks_mask && std::ranges::any_of(drawn.first(drawn.size() - drafts), is_missing)) {
      sequence->is_spoilt = true;
      sequence->fail("the model's logits were not finite, or left no token to draw");
      continue;
    }
    sequence->advance(drawn, first_draw, seconds, after.redraw);
    own.kept = sequence->computed - own.position;
    if (own.kept > 0) stepped.push_back(own);
  }
  if (after.follow && !stepped.empty()) after.follow(stepped);
  for (const SteppedRows& own : stepped) publish(*own.sequence);
  if (load.tokens > 0 && !in_long_step_) pace_.record(load, seconds);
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
