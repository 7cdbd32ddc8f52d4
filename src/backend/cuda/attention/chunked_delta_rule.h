#pragma once

#include "backend/cuda/launchers.h"

namespace tandem::cuda {

// delta_rule() for one long segment, which starts at that row of the step.
void chunked_delta_rule(Queue queue, const Step& step, int first_row, const StepSegment& segment, const DeltaRule& rule,
                        Rows out);

}  // namespace tandem::cuda
