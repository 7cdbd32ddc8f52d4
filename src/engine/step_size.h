#pragma once

#include <functional>

#include "engine/memory_plan.h"

namespace tandem {

// Each rank's, with steps of up to this many tokens.
using NeedsOfSteps = std::function<std::vector<MemoryNeeds>(int step_tokens)>;

// The most tokens in a step. An expert crosses PCIe once for each step that needs it, so steps are as large as the GPU
// can spare memory for. `on_hand` is by rank.
int choose_step_tokens(const EngineOptions& options, const NeedsOfSteps& needs, std::span<const MemoryOnHand> on_hand);

}  // namespace tandem
