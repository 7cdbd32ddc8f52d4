#pragma once

#include "backend/cuda/launchers.h"

namespace tandem::cuda {

// What is ranked: a token has a score for each run of its entries, the last of which may be short.
struct Ranking {
  int ratio;  // tokens for each entry
  int run;
  int keep;
  int32_t* selected;  // [tokens, keep]

  [[nodiscard]] TANDEM_INLINE int count(int position) const { return ceil_div((position + 1) / ratio, run); }
};

// Fills the rows of `selected` from `first_token` on, from as many rows of `scores`, which are padded to a multiple of
// 16 columns.
void keep_best(Queue queue, const Step& step, const Ranking& ranking, int first_token, Rows scores);

}  // namespace tandem::cuda
