#pragma once

#include "engine/memory_report.h"
#include "tools/plan/speed_model.h"

namespace tandem {

struct PrefillSpeed {
  int tokens = 0;
  double seconds = 0;
};

// What `serve` would do with some flags on some machine.
struct Forecast {
  std::optional<std::string> refusal;  // with it, the rest is empty
  bool suits_agents = false;           // it holds kAgentContext, or all that the model and the flags allow
  MemoryPlan plan;                     // of all ranks together
  std::vector<MemoryItem> memory;
  BytesByNode expert_ram_by_node;
  int step_tokens = 0;
  DecodeSpeed uniform_decode;
  DecodeSpeed decode;
  std::vector<PrefillSpeed> prefills;  // shortest first
  DecodeSpeed late_decode;             // after the longest of those
  double request_seconds = 0;          // for an ordinary request, by which changes are ranked

  // Of a prompt of ordinary length, or of the longest that fits.
  [[nodiscard]] const PrefillSpeed& ordinary_prefill() const { return prefills[prefills.size() > 1 ? 1 : 0]; }
};

// Builds a model's layers without weights, as `serve` would with these flags and processors, and forecasts its memory
// and speed. It keeps a reference to the sources.
class Forecaster {
 public:
  Forecaster(const EngineOptions& options, const ModelSources& sources, const MachineFigures& machine);

  // For the same machine, or one that differs only in its memories and rates.
  [[nodiscard]] Forecast on(const MachineFigures& machine) const;

  [[nodiscard]] const DeclaredModel& model() const { return model_; }
  [[nodiscard]] const Workers& workers() const { return workers_; }
  // One copy of every routed expert.
  [[nodiscard]] size_t expert_bytes() const;

 private:
  EngineOptions options_;
  Workers workers_;
  DeclaredModel model_;
};

}  // namespace tandem
