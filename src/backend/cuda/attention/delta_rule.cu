// The gated delta rule, token by token, with the state in registers.

#include "backend/cuda/device.cuh"

namespace tandem::cuda {
namespace {

constexpr int kDeltaLanes = 8;     // that share a value's 128 keys
constexpr int kDeltaValues = 32;   // of a block
constexpr int kStagedTokens = 16;  // whose inputs are in shared memory
constexpr int kDeltaThreads = kDeltaLanes * kDeltaValues;
constexpr int kKeyQuads = kDeltaHeadDim / 4;
constexpr int kLaneQuads = kKeyQuads / kDeltaLanes;

// A head's state is [values, keys], and its values are independent. Grid x runs over rows from `first_row` on, and only
// a sequence's first row has work: it takes all the sequence's rows. Grid y runs over heads, and z over runs of
// values. A thread holds every eighth quad of one value's keys.
__global__ void __launch_bounds__(kDeltaThreads) delta_rule_kernel(Step step, int first_row, DeltaRule rule, Rows out) {
  __shared__ float4 queries[kStagedTokens][kKeyQuads];
  __shared__ float4 keys[kStagedTokens][kKeyQuads];
  __shared__ float values[kStagedTokens][kDeltaValues];
  __shared__ DeltaGates gates[kStagedTokens];
  await_earlier_kernels();
  const int first = first_row + blockIdx.x;
  const StepToken token = step.tokens[first];
  if (token.rows_before > 0) return;
  const int end = first + token.rows_after + 1;
  const int head = blockIdx.y;
  const int key_column = rule.heads[head].key_head * kDeltaHeadDim;
  const int first_column = head * kDeltaHeadDim + blockIdx.z * kDeltaValues;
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
      state[quad] = own_quads(rule.state.of_slot(token.slot))[quad * kDeltaLanes];
  }

  SnapshotTarget snapshot = step.snapshot_from(first);
  for (int start = first; start < end; start += kStagedTokens) {
    const int count = min(kStagedTokens, end - start);
    __syncthreads();
    for (int i = threadIdx.x; i < count * kKeyQuads; i += kDeltaThreads) {
      const int staged = i / kKeyQuads;
      const int quad = i % kKeyQuads;
      queries[staged][quad] = reinterpret_cast<const float4*>(rule.queries.row(start + staged) + key_column)[quad];
      keys[staged][quad] = reinterpret_cast<const float4*>(rule.keys.row(start + staged) + key_column)[quad];
      static_assert(kKeyQuads == kDeltaValues);
      values[staged][quad] = rule.values.row(start + staged)[first_column + quad];
    }
    if (threadIdx.x < count) gates[threadIdx.x] = rule.gates_of(start + threadIdx.x, head);
    __syncthreads();

    for (int staged = 0; staged < count; ++staged) {
      float4 key[kLaneQuads];
      float recalled = 0;
#pragma unroll
      for (int quad = 0; quad < kLaneQuads; ++quad) {
        key[quad] = keys[staged][quad * kDeltaLanes + lane];
        recalled += dot(state[quad], key[quad]);
      }
      const float decay = gates[staged].decay;
      const float delta =
          gates[staged].beta * (values[staged][value] - decay * warp_reduce<kDeltaLanes>(recalled, Sum{}));
      float sum = 0;
#pragma unroll
      for (int quad = 0; quad < kLaneQuads; ++quad) {
        state[quad] = {decay * state[quad].x + delta * key[quad].x, decay * state[quad].y + delta * key[quad].y,
                       decay * state[quad].z + delta * key[quad].z, decay * state[quad].w + delta * key[quad].w};
        sum += dot(state[quad], queries[staged][quad * kDeltaLanes + lane]);
      }
      sum = warp_reduce<kDeltaLanes>(sum, Sum{});
      if (lane == 0) out.row(start + staged)[first_column + value] = rule.scale * sum;
      if (start + staged != snapshot.row) continue;
      save(rule.state.in_snapshot(snapshot));
      snapshot = step.snapshot_from(snapshot.row + 1);
    }
  }
  save(rule.state.of_slot(token.slot));
}

}  // namespace

void delta_rule(Queue queue, const Step& step, const DeltaRule& rule, Rows out) {
  require(vectorizable(rule.queries) && vectorizable(rule.keys), "the delta rule's rows are aligned");
  const auto start = [&](int first_row, int rows) {
    launch("the delta rule", delta_rule_kernel, queue, dim3(rows, rule.value_heads(), kDeltaHeadDim / kDeltaValues),
           kDeltaThreads, 0, step, first_row, rule, out);
  };
  // A prompt has a launch of its own, which spares the blocks for its later rows.
  step.split([](const StepSegment& segment) { return segment.rows > kStagedTokens; },
             [&](const Step& /*part*/, int first_row) { start(first_row, 1); },
             [&](const Step& part, int first_row) { start(first_row, part.count); });
}

}  // namespace tandem::cuda
