#pragma once

#include "tools/verify/limits.h"
#include "tools/verify/tuned_run.h"

namespace tandem {

// How far the tuned path's block is from the reference's, given the same input. NaN counts as infinitely far.
struct BlockDifference {
  double worst = 0;  // the length of a token's difference, over the length of its output
  int worst_token = 0;
  double other_picks = 0;  // the share of tokens that the router sent to other experts
};

struct Differences {
  std::vector<BlockDifference> blocks;
  double logprob = 0;  // the largest, among the likeliest tokens
  Limits limits;       // for this model's formats
};

// Runs all the tokens in one step, on one rank, with the CPU's plain kernels. After each block it goes on from the
// tuned path's output, so that a difference stays where it arose. It holds one layer's experts at a time.
Differences compare_with_reference(EngineOptions options, const TunedRun& tuned);

}  // namespace tandem
