#pragma once

#include <span>

#include "backend/cpu/kernels.h"
#include "backend/ops/sampling.h"
#include "backend/views.h"

namespace tandem::cpu {

void sample(const Kernels& kernels, std::span<const float> logits, const SampleSpec& spec, Sample& result);

}  // namespace tandem::cpu
