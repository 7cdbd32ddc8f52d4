#include "tools/bench/drafted.h"

#include "base/clock.h"
#include "base/error.h"

namespace tandem {

DraftedRun decode_with_drafts(Instance& instance, Drafter& drafter, std::span<const std::vector<int32_t>> sequences,
                              int prompt, int warm_up, const std::vector<double>& acceptance) {
  Scheduler scheduler(instance.plan(), instance.info().step_tokens);
  int64_t tokens = 0;
  for (const std::vector<int32_t>& sequence : sequences) {
    const Replay replay{{sequence.begin() + prompt, sequence.end()}, acceptance};
    scheduler.add(
        {.prompt = {sequence.begin(), sequence.begin() + prompt},
         .sampling = {.max_new_tokens = static_cast<int>(replay.output.size()), .temperature = 0},
         .replay = std::make_shared<Replay>(replay)},
        [&](const Event& event) { return tokens += event.failed() ? 0 : 1, true; },
        std::make_shared<std::atomic<bool>>(false));
  }
  double running = 0;
  double model = 0;
  const auto step = [&] {
    Batch batch = scheduler.next_batch();
    const double started = monotonic_seconds();
    const std::span<const Sample> samples = instance.run(batch);
    running += monotonic_seconds() - started;
    model += instance.latest_step_seconds();
    scheduler.complete(samples, instance.latest_step_seconds(), drafter.after(batch));
  };
  while (!scheduler.idle() && tokens < (1 + warm_up) * std::ssize(sequences)) step();
  const DraftTotals before = drafter.totals();
  const ExpertTraffic earlier = instance.expert_totals().traffic;
  const int64_t untimed = tokens;
  running = model = 0;
  const double start = monotonic_seconds();
  // Until the first one ends, so that every timed step has them all.
  while (scheduler.running() == std::ssize(sequences)) step();
  const double seconds = monotonic_seconds() - start;
  const DraftTotals& after = drafter.totals();
  const double rounds = after.rounds - before.rounds;
  if (rounds == 0) fail("no round of drafts was timed; raise --decode-tokens, or check the weights");
  ExpertTraffic traffic = instance.expert_totals().traffic;
  traffic.add(earlier, -1);
  const double steps = rounds / static_cast<double>(sequences.size());
  return {static_cast<double>(tokens - untimed) / seconds,
          1 + (after.accepted - before.accepted) / rounds,
          (after.checked - before.checked) / rounds,
          model / steps,
          (running - model) / steps,
          (seconds - running) / steps,
          traffic.cpu_seconds / steps,
          traffic.missed_bytes / steps};
}

}  // namespace tandem
