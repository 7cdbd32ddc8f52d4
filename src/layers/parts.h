#pragma once

#include "backend/collectives.h"
#include "base/joint_stop.h"
#include "experts/dispatch.h"
#include "layers/state.h"
#include "layers/workspace.h"
#include "weights/dense_weights.h"

namespace tandem {

// Attention averages over tokens. At full strength, dummy weights would make all tokens alike and skew the routing.
inline constexpr float kDummyAttentionGain = 0.3F;

// For benchmarks: gives a layer's picks as a table of [token id, picks], in place of its router's choice.
using ForcedRouting = std::function<std::vector<int32_t>(int layer, int experts, int picks)>;

// What layers declare their needs to when they are built. Nothing is allocated yet.
struct ModelParts {
  ModelParts(Checkpoint& dense, Checkpoint& routed, Workers workers = {}, Shard own = {})
      : shard(own), weights(dense), expert_checkpoint(routed), experts(std::move(workers)) {}

  Shard shard;  // this rank's
  DenseWeights weights;
  Checkpoint& expert_checkpoint;
  ExpertStore experts;
  Workspace workspace;
  AttentionState state;
  ForcedRouting forced_routing;  // optional
  int routed_layers = 0;
  int dummy_converted_bits = 0;  // 4 or 8 to make dummy experts as a converted directory has them
};

struct Pass;

// Sees, and may change, what passes between the blocks of a model. Each layer has two: attention, then feed-forward.
class BlockTap {
 public:
  virtual ~BlockTap() = default;

  // Before the experts of the current block run. `layer` is the expert store's.
  virtual void on_picks(const Pass& pass, int layer, Pick* picks, int picks_per_token) = 0;
  virtual void on_output(const Pass& pass, Rows output) = 0;
};

// What layers run with.
struct Pass {
  Backend& backend;
  ExpertDispatch& experts;
  Step step;
  int rank = 0;
  Collectives* collectives = nullptr;  // null where the model is not split
  JointStop* stop = nullptr;
  BlockTap* tap = nullptr;

  // A block of a split model puts out only its part of a sum. The rows have the same stride on every rank.
  void sum_over_ranks(Rows rows) const {
    if (collectives != nullptr) collectives->all_reduce(rank, rows.data, static_cast<size_t>(rows.count) * rows.stride);
  }
  void finish_block(Rows output) const {
    sum_over_ranks(output);
    if (tap != nullptr) tap->on_output(*this, output);
  }
  // Models ask between layers, and then skip the rest.
  [[nodiscard]] bool abandoned() const { return stop != nullptr && stop->stops(rank); }
};

}  // namespace tandem
