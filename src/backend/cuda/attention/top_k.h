#pragma once

#include "backend/cuda/launchers.h"

namespace tandem::cuda {

// Fills the rows of `selection.selected` from `first_token` on, from as many rows of `scores`, which are padded to a
// multiple of 16 columns.
void keep_best(Queue queue, const Step& step, const IndexerTopK& selection, int first_token, Rows scores);

}  // namespace tandem::cuda
