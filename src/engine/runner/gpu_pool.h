#pragma once

#include <vector>

#include "engine/batch.h"
#include "engine/memory_plan.h"
#include "layers/parts.h"

namespace tandem {

// Lets one rank's expert cache use the GPU memory that nothing else needs just now: the plan's borrowed pages, and the
// rows of activations that only long steps reach. Before either is written, the cache has to leave it. Addresses never
// change, so graphs stay valid. Its functions are for between steps.
class GpuPool {
 public:
  // For the cache, once the parts are allocated.
  static std::vector<std::span<std::byte>> cache_memory(const ModelParts& parts, const MemoryPlan& plan,
                                                        int step_tokens);
  // How many experts fit in those activations.
  static int spare_slots(const ModelParts& parts, int step_tokens);

  // `cache` is null if there is none.
  GpuPool(Backend& backend, const ModelParts& parts, const MemoryPlan& plan, int step_tokens, ExpertCache* cache);

  // Takes what the batch will write, and gives the activations back if it is short and no long step follows.
  void claim(const Batch& batch);
  // Takes the pages that the moves will write, and these.
  void claim_pages(std::span<const StateMove> moves, std::span<const int32_t> pages);
  // Gives back the pages that are not `held`, which is by page, and may be empty. No move may be pending.
  void release_pages(const std::vector<bool>& held);
  void release_activations();

 private:
  [[nodiscard]] Rows page(int index) const;
  void withdraw(std::span<const Rows> memory);

  Backend& backend_;
  const ModelParts& parts_;
  ExpertCache* cache_;
  int own_pages_;
  int lent_rows_;                 // the end of those; 0 if none are lent
  std::vector<bool> is_claimed_;  // by page
  int claimed_rows_ = kSharedStepTokens;
  std::vector<Rows> claimed_activations_;
};

}  // namespace tandem
