#pragma once

#include "engine/startup/declared_model.h"

namespace tandem {

// How far a sound build may be from the reference. docs/planning.md has the differences that were measured.
struct Limits {
  double attention = 0;  // of BlockDifference::worst
  double feed_forward = 0;
  double logprob = 0;
};

// Most of the difference comes from how kernels round their inputs, which depends on the weights' formats.
Limits limits_for(const RankModel& model);

}  // namespace tandem
