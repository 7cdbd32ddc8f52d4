#pragma once

#include "advice/forecast.h"

namespace tandem {

struct Change {
  enum Kind : uint8_t { kFlags, kWeights, kHardware };

  Kind kind;
  std::string action;
  Forecast forecast;
};

// Of each kind, in that order, the change that helps most, if any helps: one that makes the model fit, or else one that
// speeds an ordinary request up by a twentieth. Each has been planned like the original.
std::vector<Change> find_changes(const EngineOptions& options, ModelSources& sources, const MachineFigures& machine,
                                 const Forecaster& forecaster, const Forecast& now);

}  // namespace tandem
