#pragma once

// What a benchmark must get right before it reports a time. Each throws an Error if the answer is off.

#include <span>

#include "engine/startup/instance.h"

namespace tandem {

// The CPU's tuned expert kernels against the plain ones, on loaded experts. Returns the relative error, or nothing if
// RAM holds no expert.
std::optional<double> check_cpu_experts(Instance& instance);

// Log-probabilities of the same tokens from decode steps and from prefill, which use different kernels. Returns the
// median difference. `free_layers` are those that route for themselves, and not by a trace.
double check_decode_against_prefill(std::span<const float> decoded, std::span<const float> prefilled, int free_layers);

}  // namespace tandem
