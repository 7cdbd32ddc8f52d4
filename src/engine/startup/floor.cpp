#include "engine/startup/floor.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "base/log.h"

namespace tandem {

Floor::Floor(const DeclaredModel& model) {
  for (const RankModel& local : model.by_rank()) {
    for_each_product(local, [&](const Matrix& matrix, bool is_lm_head) {
      dense_bytes_ += static_cast<double>(matrix.bytes());
      (is_lm_head ? draw_operations_ : token_operations_) += operations_of(matrix);
    });
  }
  for_each_expert_layer(model, [&](const ExpertStore& store, int layer) {
    token_operations_ += 3 * operations_of(store.layer(layer).experts[0].gate) * store.layer(layer).picks;
  });
}

double Floor::seconds(const MachineRates& rates, const Work& work) const {
  const Ceilings& device = rates.gpu ? *rates.gpu : rates.cpu;
  const double on_device = dense_bytes_ * work.steps + work.expert_bytes - work.missed_bytes + work.attention.bytes;
  const double operations = token_operations_ * work.tokens + draw_operations_ * work.draws + work.attention.operations;
  const double missed_seconds = std::max((work.missed_bytes - work.disk_bytes) / rates.both_pipes,
                                         rates.disk ? work.disk_bytes / *rates.disk : 0);
  return std::max(on_device / device.memory_read + missed_seconds, operations / device.matrix_flops);
}

void for_each_product(const RankModel& local, const std::function<void(const Matrix&, bool)>& visit) {
  const Vocabulary& vocabulary = local.model->vocabulary();
  for (const Matrix& matrix : local.parts->weights.matrices() | std::views::take(local.parts->model_matrices)) {
    const bool is_lm_head = &matrix == &vocabulary.lm_head();
    if (is_lm_head || &matrix != &vocabulary.embedding()) visit(matrix, is_lm_head);
  }
}

void for_each_expert_layer(const DeclaredModel& model, const std::function<void(const ExpertStore&, int)>& visit) {
  for (const RankModel& local : model.by_rank()) {
    for (int layer = 0; layer < local.parts->experts.model_layers(); ++layer) visit(local.parts->experts, layer);
  }
}

double expected_experts(const ExpertLayer& layer, int tokens) {
  const auto count = static_cast<double>(layer.experts.size());
  return count * (1 - std::pow(1 - layer.picks / count, tokens));
}

std::string describe_disk_tier(const DeclaredModel& model, const MemoryPlan& plan, double rate) {
  const auto on_disk = static_cast<double>(plan.disk_expert_bytes);
  const ExpertLayer& layer = model.by_rank().front().parts->experts.layer(0);
  return fmt::format(
      "{} of experts do not fit in memory, and stay on disk. At {:.1f} GB/s, they cost a token up to "
      "{:.0f} ms, and each step of a long prompt {:.1f} s",
      log::bytes(plan.disk_expert_bytes), rate / 1e9,
      1e3 * on_disk * layer.picks / static_cast<double>(layer.experts.size()) / rate, on_disk / rate);
}

}  // namespace tandem
