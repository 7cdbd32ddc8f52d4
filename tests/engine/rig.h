#pragma once

#include <algorithm>
#include <deque>

#include "engine/scripted_model.h"

namespace tandem::test {

inline constexpr double kInstant = 1e-4;
inline constexpr double kSliceSeconds = 0.75;

// A scheduler, a scripted model and their clients.
struct Rig {
  Rig(const MemoryPlan& memory, int step_tokens) : plan(memory), scheduler(plan, step_tokens), model(plan) {}

  std::vector<int32_t> extend(std::span<const int32_t> start, size_t more) {
    std::vector<int32_t> tokens(start.begin(), start.end());
    std::generate_n(std::back_inserter(tokens), more, [&] { return random() % kVocabulary; });
    return tokens;
  }
  Client& send(Request request) {
    clients.push_back({std::move(request)});
    clients.back().join(scheduler);
    return clients.back();
  }
  Client& send(std::vector<int32_t> prompt, int new_tokens) {
    return send({std::move(prompt), {.max_new_tokens = new_tokens}});
  }
  // Returns how long it took.
  double step(double seconds_each = 0, double seconds_more = kInstant) {
    const size_t before = model.rows_computed;
    const std::vector<Sample> samples = model.run(scheduler.next_batch());
    const double seconds = seconds_more + seconds_each * static_cast<double>(model.rows_computed - before);
    scheduler.complete(samples, seconds);
    return seconds;
  }
  // A step as the engine runs it, with a time for each token. Returns how long it ran.
  double slice(double seconds_each, double seconds_more) {
    Batch batch = scheduler.next_batch();
    double whole = seconds_more;
    for (const Segment& segment : batch.segments) whole += seconds_each * static_cast<double>(segment.tokens.size());
    const double seconds = batch.resumes ? long_step_left : whole;
    if (batch.unwanted && seconds > kSliceSeconds && scheduler.others_wait()) {
      long_step_left = seconds - kSliceSeconds;
      model.run_until_pause(batch);
      scheduler.pause(std::move(batch), kSliceSeconds);
      return kSliceSeconds;
    }
    scheduler.complete(model.run(batch), seconds);
    return seconds;
  }
  void finish() {
    while (!scheduler.idle()) step();
  }
  int cached_tokens_of(std::vector<int32_t> prompt, int new_tokens = 1) {
    const Client& client = send(std::move(prompt), new_tokens);
    finish();
    client.expect_right_answers();
    return client.events.at(0).cached_tokens;
  }
  void expect_nothing_lost() {
    EXPECT_EQ(scheduler.cache().available_pages(), plan.pages);
    scheduler.flush_cache();
    const std::array<size_t, 3> all{size_t(plan.pages), size_t(plan.prefixes.ram_pages),
                                    size_t(plan.prefixes.snapshots)};
    EXPECT_EQ(scheduler.cache().free_pages_ram_pages_and_snapshots(), all);
  }

  MemoryPlan plan;
  Scheduler scheduler;
  ScriptedModel model;
  std::mt19937 random{5};
  std::deque<Client> clients;
  double long_step_left = 0;  // seconds
};

inline MemoryPlan plan_of(int slots, int pages, PrefixPlan prefixes = {}) {
  return {.slots = slots, .pages = pages, .prefixes = prefixes};
}

}  // namespace tandem::test
