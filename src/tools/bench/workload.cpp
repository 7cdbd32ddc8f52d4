#include "tools/bench/workload.h"

#include <algorithm>
#include <numeric>

#include "base/clock.h"
#include "base/error.h"

namespace tandem {

Workload::Workload(Instance& instance, std::vector<std::vector<int32_t>> sequences)
    : instance_(instance), sequences_(std::move(sequences)) {
  const int pages = ceil_div(static_cast<int>(sequences_[0].size()) - 1, kPageTokens);
  for (int sequence = 0; sequence < std::ssize(sequences_); ++sequence) {
    std::vector<int32_t>& own = pages_.emplace_back(pages);
    std::iota(own.begin(), own.end(), sequence * pages);
  }
}

void Workload::append(Batch& batch, int sequence, int first, int count, int first_scored) const {
  const std::vector<int32_t>& tokens = sequences_[sequence];
  const int first_row = static_cast<int>(batch.segments.size());  // earlier segments are single tokens
  batch.segments.push_back(Segment::of(tokens, first, count, sequence, pages_[sequence]));
  for (int position = std::max(first, first_scored); position < first + count; ++position) {
    batch.draws.push_back({first_row + position - first, {.given_token = tokens[position + 1]}});
  }
}

Usage Workload::prefill(int sequence, int end, int first_scored) {
  const int step_tokens = instance_.info().step_tokens;
  std::vector<Batch> batches;
  for (int first = 0; first < end; first += step_tokens) {
    append(batches.emplace_back(), sequence, first, std::min(step_tokens, end - first), first_scored);
  }
  return measure(batches);
}

Usage Workload::decode(int batch, int begin, int end) {
  std::vector<Batch> batches(end - begin);
  for (int position = begin; position < end; ++position) {
    for (int sequence = 0; sequence < batch; ++sequence) append(batches[position - begin], sequence, position, 1, 0);
  }
  return measure(batches);
}

Usage Workload::measure(const std::vector<Batch>& batches) {
  Usage usage{.steps = static_cast<int>(batches.size())};
  const auto add_totals = [&](double sign) {
    const ExpertTotals totals = instance_.expert_totals();
    usage.traffic.add(totals.traffic, sign);
    usage.cpu_expert_bytes += sign * totals.cpu_bytes;
    usage.admissions += sign * totals.admissions;
    for (Rank& rank : instance_.ranks()) {
      if (Backend* gpu = rank.gpu()) usage.gpu_expert_bytes += sign * static_cast<double>(gpu->expert_bytes_used());
    }
  };
  logprobs_.clear();
  add_totals(-1);
  const double start = monotonic_seconds();
  for (const Batch& batch : batches) {
    for (const Sample& sample : instance_.run(batch)) {
      if (sample.chosen.token < 0) fail("the logits are not finite, so no time is reported; check the weights");
      logprobs_.push_back(sample.chosen.logprob);
    }
  }
  usage.seconds = monotonic_seconds() - start;
  add_totals(1);
  for (const Batch& batch : batches) {
    for (const Segment& segment : batch.segments) {
      usage.tokens += static_cast<int>(segment.tokens.size());
      usage.attention += instance_.model().attention_work(segment.position, static_cast<int>(segment.tokens.size()));
    }
  }
  usage.draws = static_cast<int>(logprobs_.size());
  return usage;
}

}  // namespace tandem
