#pragma once

// What users are told of a plan.

#include "engine/activity.h"
#include "engine/memory_plan.h"

namespace tandem {

// A sentence for each flag that asks for more tokens, requests or prefix cache than the total plan gives.
std::vector<std::string> lowered_limits(const EngineOptions& options, const MemoryPlan& total, int step_tokens);

// What those ranks hold, and where. On the CPU, pages take RAM only once they are used.
std::vector<MemoryItem> itemize_memory(std::span<const MemoryNeeds> needs, std::span<const MemoryPlan> plans,
                                       bool on_gpu);

}  // namespace tandem
