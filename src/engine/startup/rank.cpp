#include "engine/startup/rank.h"

namespace tandem {

Rank::Rank(Station& station, const RankModel& local, const StepLimits& limits, const MemoryPlan& plan,
           const EngineOptions& options, Collectives* collectives, std::span<const float> popularity)
    : station_(station), local_(local) {
  ModelParts& parts = *local.parts;
  device().reserve(limits);
  parts.weights.allocate(device());
  parts.workspace.allocate(device(), limits.tokens);
  const size_t cache_bytes = plan.cache_slots * parts.experts.largest_expert_bytes();
  const size_t page_bytes = parts.state.page_bytes();
  parts.state.allocate(
      device(), plan.own_pages() * page_bytes + std::max(cache_bytes, plan.borrowed_pages * page_bytes), plan.slots);
  for (NgramTable& table : parts.ngram_tables) table.allocate(device(), limits.tokens);
  if (!popularity.empty()) parts.experts.rank_experts(popularity);
  parts.experts.place(gpu(), {plan.gpu_only_experts, plan.disk_experts});
  dispatch_ = std::make_unique<ExpertDispatch>(
      parts.experts, device(), cpu(),
      DispatchOptions{plan.all_cache_slots(), options.pcie_share, options.guess_depth, options.deterministic,
                      plan.disk_slots, GpuPool::cache_memory(parts, plan, limits.tokens)});
  for (int number = 0; number < std::ssize(popularity); ++number)
    dispatch_->popularity().add(number, popularity[number]);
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
