#pragma once

#include "engine/startup/instance.h"
#include "kv_cache/prefix_folder.h"

namespace tandem {

// The file of which experts decoding has picked most, by which the next start places them. It holds each rank's
// Popularity in turn.
std::string popular_experts_name(const DeclaredModel& model);
// Empty if there is no sound file.
std::vector<float> read_popular_experts(const PrefixFolder& folder, const DeclaredModel& model);
// Between steps.
std::vector<float> popular_experts(Instance& instance);

}  // namespace tandem
