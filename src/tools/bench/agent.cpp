#include "tools/bench/agent.h"

#include "base/clock.h"
#include "base/error.h"

namespace tandem {

AgentRun converse(Instance& instance, Drafter& drafter, const AgentScript& conversation,
                  const std::vector<double>& acceptance) {
  Scheduler scheduler(instance.plan(), instance.info().step_tokens);
  AgentRun run;
  std::vector<int32_t> history;
  double decode_seconds = 0;
  double decoded = 0;
  // Returns the wait for the first token.
  const auto ask = [&](std::span<const int32_t> added, const std::vector<int32_t>& reply) {
    history.insert(history.end(), added.begin(), added.end());
    const double asked = monotonic_seconds();
    std::optional<double> first_token;
    const auto listen = [&](const Event& event) {
      if (event.failed()) fail("{}, so no time is reported", event.error);
      if (first_token) return true;
      first_token = monotonic_seconds();
      run.computed_prompt_tokens += static_cast<int>(history.size()) - event.cached_tokens;
      return true;
    };
    scheduler.add({.prompt = history,
                   .sampling = {.max_new_tokens = static_cast<int>(reply.size()), .temperature = 0},
                   .replay = std::make_shared<Replay>(Replay{reply, acceptance})},
                  listen, std::make_shared<std::atomic<bool>>(false));
    while (!scheduler.idle()) {
      Batch batch = scheduler.next_batch();
      const std::span<const Sample> samples = instance.run(batch);
      scheduler.complete(samples, instance.latest_step_seconds(), drafter.after(batch));
    }
    decode_seconds += monotonic_seconds() - first_token.value();
    decoded += static_cast<double>(reply.size() - 1);
    return first_token.value() - asked;
  };

  const double start = monotonic_seconds();
  run.first_prompt_seconds = ask(conversation.first_prompt, {conversation.turns.front().added.front()});
  std::vector<double> waits;
  for (const auto& [added, reply] : conversation.turns) {
    waits.push_back(ask(added, reply));
    history.insert(history.end(), reply.begin(), reply.end());
  }
  run.seconds = monotonic_seconds() - start;
  run.first_token_seconds = median(waits);
  run.decode_tokens_per_second = decoded / decode_seconds;
  return run;
}

}  // namespace tandem
