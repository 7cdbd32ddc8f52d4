#include "engine/rank.h"

#include <algorithm>

#include "backend/cpu/cpu_backend.h"

namespace tandem {
namespace {

constexpr int kSampledRows = 64;

}  // namespace

Rank::Rank(Workers workers, const cpu::Kernels& kernels, const Config& config, std::unique_ptr<ModelParts> parts)
    : pool_(std::move(workers)),
      cpu_(make_cpu_backend(pool_, kernels)),
      parts_(std::move(parts)),
      model_(find_family(config)(config, *parts_)) {}

MemoryNeeds Rank::work_out_needs(int step_tokens, int context_length, int max_positions) {
  const ExpertStore& experts = parts_->experts;
  limits_ = {.tokens = step_tokens,
             .sampled_rows = kSampledRows,
             .vocabulary = model_->vocabulary().size(),
             .hidden = model_->vocabulary().head().columns,
             .widest_input = parts_->workspace.widest(),
             .index_entries = parts_->state.most_entries(context_length)};
  for (int layer = 0; layer < experts.layer_count(); ++layer) {
    limits_.picks = std::max(limits_.picks, experts.layer(layer).picks);
    limits_.expert_width = std::max(limits_.expert_width, experts.layer(layer).experts[0].gate.rows);
    limits_.expert_slices = std::max(limits_.expert_slices, experts.ram_table(layer).slice_count);
  }
  std::vector<size_t> expert_bytes;
  for (const ExpertId id : experts.gpu_order()) expert_bytes.push_back(experts.expert_bytes(id.layer));
  return {.dense_weights = parts_->weights.bytes(),
          .experts = std::move(expert_bytes),
          .expert_layers = experts.layer_count(),
          .page = parts_->state.page_bytes(),
          .slot = parts_->state.slot_bytes(),
          .snapshot = parts_->state.snapshot_bytes(),
          .activations =
              parts_->workspace.bytes(limits_.tokens) + device().scratch_bytes(limits_) + Runner::device_bytes(limits_),
          .staging = ExpertDispatch::staging_bytes(experts.largest_expert_bytes()),
          // The CPU has its own scratch memory, and rows that go to it and come back.
          .host_buffers = gpu_ ? cpu_->scratch_bytes(limits_) + 2 * sizeof(float) * limits_.tokens * limits_.hidden : 0,
          .max_positions = max_positions};
}

void Rank::allocate(const EngineOptions& options, const MemoryPlan& plan, Collectives* collectives) {
  device().reserve(limits_);
  parts_->weights.allocate(device());
  parts_->workspace.allocate(device(), limits_.tokens);
  parts_->state.allocate(device(), plan.pages, plan.slots);
  parts_->experts.place(gpu_.get(), plan.gpu_only_experts);
  dispatch_ = std::make_unique<ExpertDispatch>(
      parts_->experts, device(), *cpu_, DispatchOptions{plan.cache_slots, options.pcie_share, options.deterministic});
  const Pass every_pass{
      .backend = device(), .experts = *dispatch_, .rank = parts_->shard.index, .collectives = collectives};
  runner_ = std::make_unique<Runner>(every_pass, *model_, parts_->state, limits_, plan);
}

std::vector<LoadJob> Rank::load_jobs() {
  std::vector<LoadJob> jobs;
  parts_->weights.add_load_jobs(device(), jobs);
  parts_->experts.add_load_jobs(jobs);
  return jobs;
}

}  // namespace tandem
