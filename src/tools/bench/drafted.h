#pragma once

#include "engine/drafts/drafter.h"

namespace tandem {

struct DraftedRun {
  double tokens_per_second = 0;
  double tokens_per_round = 0;
  double drafts_per_round = 0;
  // The rest are for one round. Its time is the model's pass, the recording of graphs for that, and drafting.
  double model_seconds;
  double recording_seconds;
  double drafting_seconds;
  double cpu_seconds;  // of those, on missed experts
  double missed_bytes;
};

// Decodes the sequences together through the scheduler, as a server would. Each is a prompt and then its output, of
// which the first `warm_up` tokens are not timed.
DraftedRun decode_with_drafts(Instance& instance, Drafter& drafter, std::span<const std::vector<int32_t>> sequences,
                              int prompt, int warm_up, const std::vector<double>& acceptance);

}  // namespace tandem
