#pragma once

#include "tools/plan/forecast.h"

namespace tandem {

struct Change {
  enum Kind : uint8_t { kFlags, kWeights, kHardware };

  Kind kind;
  std::string action;
  Forecast forecast;
};

// The best change of each kind, in the order of the kinds. A change counts if it makes the model fit with an agent's
// context or, when it already does, makes an ordinary request 5% faster. Each comes with its own forecast.
std::vector<Change> find_changes(const EngineOptions& options, ModelSources& sources, const MachineFigures& machine,
                                 const Forecaster& forecaster, const Forecast& now);

}  // namespace tandem
