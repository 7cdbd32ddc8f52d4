#pragma once

#include <string>

#include "hub/options.h"
#include "tools/plan/machine_figures.h"

namespace tandem {

struct PlanOptions {
  MachineDescription machine;
  bool json = false;
};

// Each is a path or a repo id. The model may also be a config's JSON file, and the experts need not be there yet.
struct PlanSubject {
  std::string model;
  std::optional<std::string> experts;
  HubOptions model_hub;
  HubOptions experts_hub;
};

// Prints what `serve` would do, and reads no weights. A model that does not fit is a result, not an error. For a
// repository with several GGUF models it compares them, and plans the best.
void run_plan(const EngineOptions& engine, const PlanSubject& subject, const PlanOptions& options);

}  // namespace tandem
