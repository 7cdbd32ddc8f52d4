// The gated delta rule for few rows: token by token, with the state in registers.

#include "backend/cuda/attention/chunked_delta_rule.h"
#include "backend/cuda/device.cuh"

namespace tandem::cuda {
namespace {

constexpr int kDeltaLanes = 8;    // that share a value's 128 keys
constexpr int kDeltaValues = 32;  // of a block
constexpr int kStagedTokens = 8;  // whose inputs are in shared memory
constexpr int kDeltaThreads = kDeltaLanes * kDeltaValues;
constexpr int kKeyQuads = kDeltaHeadDim / 4;
constexpr int kLeastChunkedRows = 32;
constexpr int kLaneQuads = kKeyQuads / kDeltaLanes;

// A head's state is [values, keys], and its values are independent. Grid x runs over runs of values, and y over heads.
// Grid z runs over rows from `first_row` on, and only a sequence's first row has work: it takes all the sequence's
// rows. A thread holds every eighth quad of one value's keys.
__global__ void __launch_bounds__(kDeltaThreads) delta_rule_kernel(Step step, int first_row, DeltaRule rule, Rows out) {
  __shared__ float4 queries[kStagedTokens][kKeyQuads];
  __shared__ float4 keys[kStagedTokens][kKeyQuads];
  __shared__ float values[kStagedTokens][kDeltaValues];
  __shared__ __align__(16) float decays[kStagedTokens][kDeltaHeadDim];
  __shared__ float betas[kStagedTokens];
  const int first = first_row + blockIdx.z;
  const StepToken token = step.tokens[first];
  if (token.rows_before > 0) return await_earlier_kernels();
  const int end = first + token.rows_after + 1;
  const int head = blockIdx.y;
  const int key_column = rule.heads[head].key_head * kDeltaHeadDim;
  const int first_column = head * kDeltaHeadDim + blockIdx.x * kDeltaValues;
  const int value = threadIdx.x / kDeltaLanes;
  const int lane = threadIdx.x % kDeltaLanes;

  float4 state[kLaneQuads] = {};
  const auto own_quads = [&](float* heads) {
    return reinterpret_cast<float4*>(heads) + (first_column + value) * kKeyQuads + lane;
  };
  const auto save = [&](float* heads) {
#pragma unroll
    for (int quad = 0; quad < kLaneQuads; ++quad) own_quads(heads)[quad * kDeltaLanes] = state[quad];
  };
  if (token.position > 0) {
#pragma unroll
    for (int quad = 0; quad < kLaneQuads; ++quad)
      state[quad] = __ldcg(own_quads(rule.state.of_slot(token.slot)) + quad * kDeltaLanes);
  }

  SnapshotTarget snapshot = step.snapshot_from(first);
  const int first_tentative = end - token.tentative;
  const int first_value = blockIdx.x * kDeltaValues;
  // Rows before the first stand for the unsettled ones of the step before, whose inputs are in the log. They need
  // not wait for the kernel before.
  const auto logged = [&](int row) -> DeltaInputs& { return rule.logged(token, token.position + row - first, head); };
  for (int start = first - token.unsettled, count = 0; start < end; start += count) {
    const bool is_logged = start < first;
    count = min(kStagedTokens, (is_logged ? first : end) - start);
    if (start == first) await_earlier_kernels();
    __syncthreads();
    // A warp stages a row, and all its loads start before its first store.
    static_assert(kKeyQuads == kWarp && kDeltaValues == kWarp && kStagedTokens * kWarp == kDeltaThreads);
    if (const int staged = warp_index(), row = start + staged, quad = lane_index(); staged < count) {
      const float4 query = is_logged ? float4{} : quad_at(rule.queries.row(row) + key_column, 4 * quad);
      const float4 key = quad_at(is_logged ? logged(row).key : rule.keys.row(row) + key_column, 4 * quad);
      const float own = is_logged ? logged(row).value[first_value + quad] : rule.values.row(row)[first_column + quad];
      const float beta = is_logged ? logged(row).beta : rule.beta(row, head);
      const auto decay_of = [&](int channel) { return __expf(rule.log_decay(row, head, 4 * quad + channel)); };
      const float4 decay = is_logged ? quad_at(logged(row).decays, 4 * quad)
                                     : float4{decay_of(0), decay_of(1), decay_of(2), decay_of(3)};
      queries[staged][quad] = query;
      keys[staged][quad] = key;
      values[staged][quad] = own;
      quad_at(decays[staged], 4 * quad) = decay;
      if (quad == 0) betas[staged] = beta;
      if (row >= first_tentative) logged(row).value[first_value + quad] = own;
      if (row >= first_tentative && blockIdx.x == 0) {
        quad_at(logged(row).key, 4 * quad) = key;
        quad_at(logged(row).decays, 4 * quad) = decay;
        if (quad == 0) logged(row).beta = beta;
      }
    }
    __syncthreads();

    for (int staged = 0; staged < count; ++staged) {
      if (start + staged == first_tentative) save(rule.state.of_slot(token.slot));
      float4 key[kLaneQuads];
      float recalled = 0;
#pragma unroll
      for (int quad = 0; quad < kLaneQuads; ++quad) {
        key[quad] = keys[staged][quad * kDeltaLanes + lane];
        state[quad] = times(state[quad], quad_at(decays[staged], 4 * (quad * kDeltaLanes + lane)));
        recalled += dot(state[quad], key[quad]);
      }
      const float delta = betas[staged] * (values[staged][value] - warp_reduce<kDeltaLanes>(recalled, Sum{}));
#pragma unroll
      for (int quad = 0; quad < kLaneQuads; ++quad) state[quad] = add_times(state[quad], delta, key[quad]);
      if (is_logged) continue;
      float sum = 0;
#pragma unroll
      for (int quad = 0; quad < kLaneQuads; ++quad) sum += dot(state[quad], queries[staged][quad * kDeltaLanes + lane]);
      sum = warp_reduce<kDeltaLanes>(sum, Sum{});
      if (lane == 0) out.row(start + staged)[first_column + value] = rule.scale * sum;
      if (start + staged != snapshot.row) continue;
      save(rule.state.in_snapshot(snapshot));
      snapshot = step.snapshot_from(snapshot.row + 1);
    }
  }
  if (token.tentative == 0) save(rule.state.of_slot(token.slot));
}

}  // namespace

void delta_rule(Queue queue, const Step& step, const DeltaRule& rule, Rows out) {
  require(vectorizable(rule.queries) && vectorizable(rule.keys) && vectorizable(rule.values),
          "the delta rule's rows are aligned");
  step.split(
      [](const StepSegment& segment) { return segment.rows >= kLeastChunkedRows; },
      [&](const Step& part, int first_row) { chunked_delta_rule(queue, step, first_row, part.segments[0], rule, out); },
      [&](const Step& part, int first_row) {
        launch("the delta rule", delta_rule_kernel, queue,
               dim3(kDeltaHeadDim / kDeltaValues, rule.value_heads(), part.count), kDeltaThreads, 0, step, first_row,
               rule, out);
      });
}

}  // namespace tandem::cuda
