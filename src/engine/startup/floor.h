#pragma once

#include "engine/startup/declared_model.h"
#include "engine/startup/rates.h"

namespace tandem {

// The work in a run of steps, from which its floor is computed.
struct Work {
  double seconds = 0;
  int64_t steps = 0;
  int64_t tokens = 0;
  int64_t draws = 0;
  // An expert counts once for each step that needs it.
  double expert_bytes = 0;
  double missed_bytes = 0;  // the part of expert_bytes that was not on the GPU
  AttentionWork attention;
  double disk_bytes = 0;  // of missed_bytes
};

// The least time that work could take: reading its matrices and keys, or their arithmetic if that takes longer.
class Floor {
 public:
  explicit Floor(const DeclaredModel& model);

  [[nodiscard]] double seconds(const MachineRates& rates, const Work& work) const;

 private:
  double dense_bytes_ = 0;
  double token_operations_ = 0;
  double draw_operations_ = 0;
};

inline double operations_of(const auto& matrix) { return 2.0 * matrix.rows * matrix.columns; }

// Calls visit(matrix, is_lm_head) for each dense matrix that a step multiplies by.
void for_each_product(const RankModel& local, const std::function<void(const Matrix&, bool)>& visit);
// Calls visit(store, layer) for each rank's part of each layer of experts.
void for_each_expert_layer(const DeclaredModel& model, const std::function<void(const ExpertStore&, int)>& visit);

// How many of a layer's experts a step of this many tokens needs, if picks are independent. For one token it is exact.
double expected_experts(const ExpertLayer& layer, int tokens);

// A sentence on the experts that stay on disk, and on what reading them at `rate` bytes a second costs.
std::string describe_disk_tier(const DeclaredModel& model, const MemoryPlan& plan, double rate);

}  // namespace tandem
