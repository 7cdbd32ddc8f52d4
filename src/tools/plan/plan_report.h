#pragma once

#include "tools/plan/changes.h"
#include "tools/plan/variants.h"

namespace tandem {

struct PlanReport {
  std::string model;
  const Forecaster& forecaster;
  const MachineFigures& machine;
  const Forecast& forecast;
  std::vector<Change> changes;
  std::vector<std::string> notes;
  std::span<const VariantPlan> variants;  // of which `model` is the best, if a repository has several
};

std::string plan_as_text(const PlanReport& report);
std::string plan_as_json(const PlanReport& report);

}  // namespace tandem
