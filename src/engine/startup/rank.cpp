#include "engine/startup/rank.h"

namespace tandem {

Rank::Rank(Station& station, const RankModel& local, const StepLimits& limits, const MemoryPlan& plan,
           const EngineOptions& options, Collectives* collectives)
    : station_(station), local_(local) {
  ModelParts& parts = *local.parts;
  device().reserve(limits);
  parts.weights.allocate(device());
  parts.workspace.allocate(device(), limits.tokens);
  parts.state.allocate(device(), plan.pages, plan.slots);
  for (NgramTable& table : parts.ngram_tables) table.allocate(device(), limits.tokens);
  parts.experts.place(gpu(), plan.gpu_only_experts);
  dispatch_ = std::make_unique<ExpertDispatch>(
      parts.experts, device(), cpu(),
      DispatchOptions{plan.cache_slots, options.pcie_share, options.guess_depth, options.deterministic});
  const Pass every_pass{
      .backend = device(), .experts = *dispatch_, .rank = parts.shard.index, .collectives = collectives};
  runner_ = std::make_unique<Runner>(every_pass, model(), parts, limits, plan);
}

std::vector<LoadJob> Rank::load_jobs() {
  std::vector<LoadJob> jobs;
  local_.parts->weights.add_load_jobs(device(), jobs);
  local_.parts->experts.add_load_jobs(jobs);
  return jobs;
}

}  // namespace tandem
