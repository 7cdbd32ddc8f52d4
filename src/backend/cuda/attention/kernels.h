#pragma once

// The kernels that attend() chooses from. `queries` and `out` are [the step's rows, heads * head_dim].

#include "backend/cuda/launchers.h"

namespace tandem::cuda {

// The splits of one row's keys.
struct SplitRange {
  int first;
  int count;
};

// The unnormalised results of attention over splits of the keys, indexed [split, head].
struct Partials {
  float2* peak_and_total = nullptr;  // the highest scaled score, and the sum of the weights below it
  float* values = nullptr;           // [..., head_dim]
  SplitRange* of_row = nullptr;      // if null, every row has `splits` in turn
  int splits = 1;                    // the most that a row has

  static size_t bytes_of_split(const Attention& attention) {
    return sizeof(float) * attention.heads * (attention.head_dim + 2);
  }
  void take(Queue& queue, const Attention& attention, size_t split_count) {
    peak_and_total = queue.take<float2>(split_count * attention.heads);
    values = queue.take<float>(split_count * attention.heads * attention.head_dim);
  }
};

// Any rows of any shape. Each row reads its keys anew, so it is for decoding and for short segments.
void attend_decode(Queue queue, const Step& step, const Attention& attention, Rows queries, Rows out);

// One segment with grouped-query heads. Neighbouring rows share their reading of the keys. Without a page table,
// the entries lie in order.
bool suits_prefill(const Attention& attention, const StepSegment& segment);
void attend_prefill(Queue queue, const Step& step, const Attention& attention, Rows queries, Rows out);

// One segment whose keys are their own values and serve many heads, as in absorbed MLA and in DeepSeek-V4.
bool suits_latent(const Queue& queue, const Attention& attention, const StepSegment& segment);
void attend_latent(Queue queue, const Step& step, const Attention& attention, Rows queries, Rows out);

// Applies Attention::output_rope, which combine() does too.
void rotate_output(const Queue& queue, const Step& step, const Attention& attention, Rows out);
// Writes the rows of `out` that have more than one split.
void combine(const Queue& queue, const Step& step, const Attention& attention, const Partials& partials, Rows out);

}  // namespace tandem::cuda
