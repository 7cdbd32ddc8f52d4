#pragma once

#include <vector>

#include "engine/startup/instance.h"

namespace tandem {

// The time, steps and expert traffic of one prefill or decode run.
struct Usage {
  double seconds = 0;
  int tokens = 0;
  int steps = 0;
  int draws = 0;
  AttentionWork attention;
  ExpertTraffic traffic;
  double cpu_expert_bytes = 0;
  double gpu_expert_bytes = 0;  // those that crossed PCIe too
  double admissions = 0;
};

// Sequences of given tokens. They are fed rather than sampled, since random weights would fall into a loop.
class Workload {
 public:
  // The sequences must have equal lengths. The last token of each is scored, but never fed.
  Workload(Instance& instance, std::vector<std::vector<int32_t>> sequences);

  // Feeds tokens [0, end) of one sequence in steps as large as may be, scoring successors from `first_scored` on.
  Usage prefill(int sequence, int end, int first_scored);
  // Feeds tokens [begin, end) of the first `batch` sequences, one of each per step.
  Usage decode(int batch, int begin, int end);

  // The log-probabilities that the latest prefill() or decode() scored.
  [[nodiscard]] const std::vector<float>& logprobs() const { return logprobs_; }

 private:
  void append(Batch& batch, int sequence, int first, int count, int first_scored) const;
  Usage measure(const std::vector<Batch>& batches);

  Instance& instance_;
  std::vector<std::vector<int32_t>> sequences_;
  std::vector<std::vector<int32_t>> pages_;
  std::vector<float> logprobs_;
};

}  // namespace tandem
