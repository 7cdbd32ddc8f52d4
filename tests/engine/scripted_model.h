#pragma once

#include <gtest/gtest.h>

#include <array>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "engine/scheduler/scheduler.h"

namespace tandem::test {

inline constexpr int kVocabulary = 1000;

inline uint32_t fold(uint32_t hash, int32_t token) { return hash * 31 + token + 1; }

inline int32_t successor(std::span<const int32_t> history) {
  uint32_t hash = 0;
  for (const int32_t token : history) hash = fold(hash, token);
  return static_cast<int32_t>(hash % kVocabulary);
}

// Says successor(), but works it out from its pages and, where there are snapshots, checks its slot, as recurrent
// state, against them. So a page or snapshot that is shared, lost, stale or wrongly moved shows.
class ScriptedModel {
 public:
  explicit ScriptedModel(const MemoryPlan& plan)
      : pages_(plan.pages),
        ram_pages_(plan.prefixes.ram_pages),
        slots_(plan.slots),
        snapshots_(plan.prefixes.snapshots) {}

  // The first layers of a step. They leave what they have written useless to anyone, and the rest to resume.
  void run_until_pause(const Batch& batch) {
    move(batch);
    for (const Segment& segment : batch.segments) {
      if (!batch.resumes) paused_slots_[segment.slot] = std::exchange(slots_.at(segment.slot), 0);
    }
    abandon(batch);
  }

  void move(const Batch& batch) {
    for (const auto& [kind, from, to] : batch.moves) {
      if (kind == StateMove::kPageToRam) ram_pages_.at(to) = pages_.at(from);
      if (kind == StateMove::kPageFromRam) pages_.at(to) = ram_pages_.at(from);
      if (kind == StateMove::kSnapshotToSlot) slots_.at(to) = snapshots_.at(from);
      ++moves[kind];
    }
  }

  std::vector<Sample> run(const Batch& batch) {
    move(batch);
    for (const Segment& segment : batch.segments) {
      if (batch.resumes) slots_.at(segment.slot) += paused_slots_.at(segment.slot);
    }
    if (batch.unwanted && batch.unwanted()) return abandon(batch);
    std::vector<int32_t> predictions;
    for (const Segment& segment : batch.segments) run(segment, predictions);
    rows_computed += predictions.size();
    widest_step = std::max(widest_step, predictions.size());
    std::vector<Sample> samples;
    for (const Draw& draw : batch.draws) {
      const int32_t predicted = predictions.at(draw.row);
      samples.push_back(
          {{draw.spec.given_token >= 0 ? draw.spec.given_token : predicted, static_cast<float>(predicted)}});
    }
    return samples;
  }

  size_t rows_computed = 0;
  size_t widest_step = 0;
  std::array<int, 3> moves{};  // by kind

 private:
  using Page = std::array<int32_t, kPageTokens>;

  int32_t& cell(const Segment& segment, int position) {
    return pages_.at(segment.pages[position / kPageTokens])[position % kPageTokens];
  }

  void run(const Segment& segment, std::vector<int32_t>& predictions) {
    uint32_t hash = 0;
    for (int position = 0; position < segment.position; ++position) hash = fold(hash, cell(segment, position));
    uint32_t& state = slots_.at(segment.slot);
    for (int position = segment.position - segment.unsettled; position < segment.position; ++position)
      state = fold(state, cell(segment, position));
    EXPECT_TRUE(snapshots_.empty() || segment.position == 0 || state == hash);
    EXPECT_TRUE(segment.tentative <= kMostTentativeRows && (segment.tentative == 0 || segment.snapshots.empty()));
    int position = segment.position;
    for (const int32_t token : segment.tokens) {
      hash = fold(hash, cell(segment, position++) = token);
      if (position <= segment.position + std::ssize(segment.tokens) - segment.tentative) state = hash;
      predictions.push_back(static_cast<int32_t>(hash % kVocabulary));
      for (const SnapshotOrder& order : segment.snapshots) {
        if (order.tokens == position) snapshots_.at(order.snapshot) = hash;
      }
    }
  }

  std::vector<Sample> abandon(const Batch& batch) {
    for (const Segment& segment : batch.segments) {
      for (int i = 0; i < std::ssize(segment.tokens); ++i) cell(segment, segment.position + i) = -7;
      for (const SnapshotOrder& order : segment.snapshots) snapshots_.at(order.snapshot) = 0;
    }
    return std::vector<Sample>(batch.draws.size());
  }

  std::vector<Page> pages_;
  std::vector<Page> ram_pages_;
  std::vector<uint32_t> slots_;
  std::map<int, uint32_t> paused_slots_;
  std::vector<uint32_t> snapshots_;
};

struct Client {
  Request request;
  CancelFlag cancel = std::make_shared<std::atomic<bool>>(false);
  std::vector<Event> events;

  void join(Scheduler& scheduler) {
    scheduler.add(request, [this](Event event) { return events.push_back(std::move(event)), true; }, cancel);
  }

  // As far as it got, if it was cancelled.
  void expect_right_answers() const {
    if (!*cancel) {
      ASSERT_EQ(events.size(), std::max(request.sampling.max_new_tokens, 1));
      EXPECT_EQ(events.back().finish, Finish::kLength);
    }
    if (events.empty()) return;
    size_t position = request.score_prompt_from.value_or(request.prompt.size());
    for (const TokenScore& score : events[0].prompt_scores) {
      EXPECT_EQ(score.token, request.prompt.at(position));
      EXPECT_EQ(score.logprob, successor(std::span(request.prompt).first(position++)));
    }
    EXPECT_EQ(position, request.prompt.size());
    std::vector<int32_t> history = request.prompt;
    for (const Event& event :
         std::span(events).first(std::min<size_t>(events.size(), request.sampling.max_new_tokens))) {
      history.push_back(successor(history));
      ASSERT_EQ(event.token->token, history.back());
    }
  }
};

}  // namespace tandem::test
