#pragma once

#include <span>

#include "backend/backend.h"
#include "backend/collectives.h"

namespace tandem {

// Has the ranks add up known integers, in a few sizes. That shows a transport that cannot connect, and a board that
// claims peer access and then loses the data.
//
// Throws an Error if a sum fails, is wrong or takes more than `seconds`. The collectives have then been aborted, and
// the back ends are idle and can be used with others. If the abort leaves a rank stuck, the process ends.
void run_trial_sums(Collectives& collectives, std::span<Backend* const> ranks, double seconds);

}  // namespace tandem
