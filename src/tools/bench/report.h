#pragma once

#include <string>
#include <vector>

#include "engine/startup/floor.h"
#include "tools/bench/agent.h"
#include "tools/bench/drafted.h"
#include "tools/bench/workload.h"

namespace tandem {

struct BenchRow {
  int prompt_tokens = 0;
  int batch = 0;  // 0 for the prefill
  Usage usage;    // of the median run
  std::optional<DraftedRun> drafted;
};

struct BenchReport {
  bool dummy_weights = false;
  std::string routing;
  int repeats = 0;
  double ready_seconds = 0;
  size_t peak_ram_bytes = 0;  // before the ceilings' probes took theirs
  size_t used_gpu_bytes = 0;  // at that time too; nothing is freed before
  double decode_difference = 0;
  std::optional<double> cpu_expert_error;
  MachineRates rates;
  std::vector<BenchRow> rows;
  std::optional<AgentRun> conversation;  // the median run
};

void print_table(Instance& instance, const BenchReport& report);
void print_json(Instance& instance, const BenchReport& report);

}  // namespace tandem
