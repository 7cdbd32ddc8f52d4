#pragma once

#include <span>

#include "backend/cpu/kernels.h"
#include "backend/operations.h"

namespace tandem::cpu {

void sample(const Kernels& kernels, std::span<const float> logits, const SampleSpec& spec, Sample& result);

}  // namespace tandem::cpu
