#pragma once

#include "engine/drafts/drafter.h"

namespace tandem {

// A coding agent's conversation: a long first prompt, and then turns that each add a tool's result and get a reply.
struct AgentScript {
  std::vector<int32_t> first_prompt;
  struct Turn {
    std::vector<int32_t> added;
    std::vector<int32_t> reply;
  };
  std::vector<Turn> turns;
};

struct AgentRun {
  double seconds = 0;
  double first_prompt_seconds = 0;
  double first_token_seconds = 0;  // the median over the turns
  double decode_tokens_per_second = 0;
  int computed_prompt_tokens = 0;  // that the prefix cache did not have
};

// Sends each turn with all before it, through the scheduler and the prefix cache. `acceptance` is as in Replay.
AgentRun converse(Instance& instance, Drafter& drafter, const AgentScript& conversation,
                  const std::vector<double>& acceptance);

}  // namespace tandem
