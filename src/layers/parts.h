#pragma once

#include "backend/collectives.h"
#include "experts/dispatch.h"
#include "kv_cache/kv_cache.h"
#include "layers/attention_cost.h"
#include "layers/ngram_table.h"
#include "layers/workspace.h"
#include "weights/dense_weights.h"

namespace tandem {

// Scales the dummy weights of attention's output projection. Attention averages over tokens, so at full strength it
// would make all tokens alike and send them to the same experts.
inline constexpr float kDummyAttentionGain = 0.3F;

// For benchmarks and tests: tables of [token id, picks] that replace a layer's choices. An empty one replaces none.
struct ForcedTables {
  std::vector<int32_t> picks;
  std::vector<int32_t> guesses;
};
using ForcedRouting = std::function<ForcedTables(int layer, int experts, int picks)>;

// Owns one rank's weights, KV cache and activations. Layers declare what they need to it while they are built, and keep
// references into it. Memory is planned from those declarations, and only then allocated.
struct ModelParts {
  ModelParts(Checkpoint& dense, Checkpoint& routed, Workers workers = {}, Shard own = {})
      : shard(own), weights(dense), expert_checkpoint(&routed), experts(std::move(workers)) {}

  Shard shard;  // this tensor-parallel rank's index, and the number of ranks
  DenseWeights weights;
  Checkpoint* expert_checkpoint;  // --kt-weight-path, or the same as the dense weights'
  ExpertStore experts;
  Workspace workspace;
  KvCache state;
  std::deque<NgramTable> ngram_tables;
  std::vector<AttentionCost> attention_costs;
  // Numbers the tokens so that those which differ only in case, accents or spacing are alike. It reads the tokenizer.
  std::function<std::vector<int32_t>()> read_token_classes;
  ForcedRouting forced_routing;  // optional
  bool wants_draft_head = false;
  Checkpoint* draft_checkpoint = nullptr;  // --speculative-draft-model-path, with the head's experts
  int model_matrices = INT32_MAX;          // of weights.matrices(); those after them are a draft head's
  int routed_layers = 0;                   // MoE layers declared so far
  int dummy_converted_bits = 0;            // 4 or 8 to make dummy experts as a converted directory has them
};

struct Pass;

// A hook with which `tandem verify` records or replaces each block's output and each router's picks. A layer has two
// blocks: attention, then feed-forward.
class BlockTap {
 public:
  virtual ~BlockTap() = default;

  // Before the experts of the current block run. `layer` is the index in the ExpertStore, which counts only MoE
  // layers. `picks` is [tokens, picks_per_token], in the back end's memory.
  virtual void on_picks(const Pass& pass, int layer, Pick* picks, int picks_per_token) = 0;
  virtual void on_output(const Pass& pass, Rows output) = 0;
};

// The context of one forward pass on one rank. It owns nothing.
struct Pass {
  Backend& backend;
  ExpertDispatch& experts;
  Step step;
  int rank = 0;
  Collectives* collectives = nullptr;  // null without tensor parallelism
  BlockTap* tap = nullptr;

  [[nodiscard]] bool is_short() const { return step.count <= kShortStepRows; }
  // The back end's branches, in a short step. A long one keeps the GPU busy as it is.
  void mark(Branch branch) const {
    if (is_short()) backend.mark(branch);
  }
  void fork(Branch branch, const std::function<void()>& issue) const {
    if (is_short()) {
      backend.fork(branch, issue);
    } else {
      issue();
    }
  }
  void fork_and_join(Branch branch, const std::function<void()>& issue) const {
    fork(branch, issue);
    backend.join(branch);
  }
  // After a feed-forward block that started at Branch::kGuess's mark, for the next one. The GPU guesses while it waits
  // for the CPU.
  void guess(const std::function<void()>& issue) const {
    fork_and_join(Branch::kGuess, issue);
    experts.fetch_guessed();
  }
  // All-reduces rows of which each rank has computed one term. They have the same stride on every rank.
  void sum_over_ranks(Rows rows) const {
    if (collectives != nullptr) collectives->all_reduce(rank, rows.data, static_cast<size_t>(rows.count) * rows.stride);
  }
  // A model calls this on each block's output, before it adds that to the residual.
  void finish_block(Rows output) const {
    sum_over_ranks(output);
    if (tap != nullptr) tap->on_output(*this, output);
  }
};

}  // namespace tandem
