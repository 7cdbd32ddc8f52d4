#include "backend/cpu/linear_attention.h"

namespace tandem::cpu {

void causal_conv(const Context& context, const Step& step, const CausalConv& conv, Rows out) {
  const int runs = ceil_div(out.width, kDeltaHeadDim);
  context.for_each(out.count * runs, kDeltaHeadDim * (conv.inputs.capacity + 1), [&](int task) {
    const int index = task / runs;
    const int first = task % runs * kDeltaHeadDim;
    const int count = std::min(kDeltaHeadDim, out.width - first);
    const StepToken& token = step.tokens[index];
    float sums[kDeltaHeadDim] = {};
    for (int back = 0; back <= conv.reach(token); back += conv.dilation) {
      const float* x = conv.inputs.row<const float>(token, index, back) + first;
      const float* weights = conv.weights + back / conv.dilation * conv.channels + first;
      for (int i = 0; i < count; ++i) sums[i] += weights[i] * x[i];
    }
    float filtered[kDeltaHeadDim];
    std::ranges::fill(filtered, 1.0F);
    context.kernels.swiglu(sums, filtered, INFINITY, count, filtered);
    float* row = out.row(index) + first;
    for (int i = 0; i < count; ++i) row[i] = conv.adds ? row[i] + filtered[i] : filtered[i];
  });
}

// A task takes one head through all of a sequence's rows, so its state stays in that core's cache.
void delta_rule(const Context& context, const Step& step, const DeltaRule& rule, Rows out) {
  const int heads = rule.value_heads();
  context.pool.parallel_for(step.segment_count * heads, [&](int task, int /*worker*/) {
    const int head = task % heads;
    const StepSegment& segment = step.segments[task / heads];
    int first = 0;
    for (const StepSegment* earlier = step.segments; earlier != &segment; ++earlier) first += earlier->rows;
    const int key_column = rule.heads[head].key_head * kDeltaHeadDim;
    float* state = rule.state.of_slot(segment.slot) + head * kDeltaStateFloats;
    if (segment.position == 0) std::fill_n(state, kDeltaStateFloats, 0);

    const StepToken& token = step.tokens[first];
    for (int position = segment.position - token.unsettled; position < segment.position; ++position) {
      const DeltaInputs& kept = rule.logged(token, position, head);
      float unused[kDeltaHeadDim];
      context.kernels.delta_step({kept.key, kept.key, kept.value, kept.decays, kept.beta, 0}, state, unused);
    }

    SnapshotTarget snapshot = step.snapshot_from(first);
    const int first_tentative = first + segment.rows - token.tentative;
    for (int row = first; row < first + segment.rows; ++row) {
      float decays[kDeltaHeadDim];
      const int distinct = rule.decays_by_channel() ? kDeltaHeadDim : 1;
      for (int channel = 0; channel < distinct; ++channel) decays[channel] = rule.log_decay(row, head, channel);
      context.kernels.exponentiate(decays, distinct, 0);
      std::fill(decays + distinct, decays + kDeltaHeadDim, decays[0]);
      if (row == first_tentative) {
        alignas(64) thread_local float trial[kDeltaStateFloats];
        std::copy_n(state, kDeltaStateFloats, trial);
        state = trial;
      }
      if (row >= first_tentative) {
        DeltaInputs& inputs = rule.logged(token, segment.position + row - first, head);
        std::copy_n(rule.keys.row(row) + key_column, kDeltaHeadDim, inputs.key);
        std::copy_n(rule.values.row(row) + head * kDeltaHeadDim, kDeltaHeadDim, inputs.value);
        std::ranges::copy(decays, inputs.decays);
        inputs.beta = rule.beta(row, head);
      }
      context.kernels.delta_step(
          {rule.queries.row(row) + key_column, rule.keys.row(row) + key_column,
           rule.values.row(row) + head * kDeltaHeadDim, decays, rule.beta(row, head), rule.scale},
          state, out.row(row) + head * kDeltaHeadDim);
      if (row != snapshot.row) continue;
      std::copy_n(state, kDeltaStateFloats, rule.state.in_snapshot(snapshot) + head * kDeltaStateFloats);
      snapshot = step.snapshot_from(row + 1);
    }
  });
}

}  // namespace tandem::cpu
