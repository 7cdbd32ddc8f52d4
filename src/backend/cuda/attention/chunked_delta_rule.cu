// The gated delta rule for a prompt, on tensor cores, 16 tokens at a time.
//
// Let K and Q be a chunk's keys and queries, decayed from its start, and S the state there. The tokens' changes to the
// state are D = T (V - K S), where T solves for how each token recalls what the earlier ones wrote. The output is
// Q S + P D, where P is their causal attention. Neither T nor P depends on S, so one kernel prepares all chunks at
// once, and only the second goes through them in turn. Operands are BF16, and the state stays FP32.

#include "backend/cuda/attention/chunked_delta_rule.h"
#include "backend/cuda/attention/softmax.cuh"

namespace tandem::cuda {
namespace {

constexpr int kChunk = 16;
constexpr int kStride = kDeltaHeadDim + kRowPadding;
constexpr int kSquareStride = kChunk + kRowPadding;
constexpr int kMostChunks = 128;  // of one launch
constexpr int kScanValues = 64;   // of a block, 16 to a warp
constexpr int kScanThreads = kScanValues / 16 * kWarp;
constexpr int kStages = 4;

struct __align__(16) Prepared {
  Bf16 keys[kChunk][kStride];
  Bf16 queries[kChunk][kStride];
  Bf16 late_keys[kChunk][kStride];  // decayed from each token to the chunk's end
  Bf16 solver[kChunk][kSquareStride];
  Bf16 attention[kChunk][kSquareStride];
  float decays[kDeltaHeadDim];  // over the whole chunk
};

constexpr int kPreparedPieces = sizeof(Prepared) / sizeof(uint4);

__device__ __forceinline__ Bf16 rounded(float value) { return static_cast<Bf16>(pack_bf16(value, 0)); }

// Grid x runs over the chunks of `rows` rows, and y over heads. A thread takes a key channel. A last chunk is padded
// with tokens that change nothing.
__global__ void __launch_bounds__(kDeltaHeadDim)
    prepare_kernel(const __grid_constant__ DeltaRule rule, int first_row, int rows, Prepared* all) {
  __shared__ Prepared own;
  // The factors of products between two tokens: the later one's key and query, and the earlier one's key.
  __shared__ __align__(16) Bf16 factors[3][kChunk][kStride];
  __shared__ float betas[kChunk];
  __shared__ float head_logs[kChunk];  // of the decay that all channels share, since the chunk's start
  __shared__ float recalls[kChunk][kChunk + 1];
  await_earlier_kernels();
  const int head = blockIdx.y;
  const int channel = threadIdx.x;
  const int first = first_row + blockIdx.x * kChunk;
  const int count = min(kChunk, first_row + rows - first);
  const int column = rule.heads[head].key_head * kDeltaHeadDim + channel;
  const bool by_channel = rule.decays_by_channel();

  float keys[kChunk];
  float queries[kChunk];
  float logs[kChunk] = {};  // of this channel's own decay
#pragma unroll
  for (int t = 0; t < kChunk; ++t) {
    keys[t] = t < count ? rule.keys.row(first + t)[column] : 0;
    queries[t] = t < count ? rule.scale * rule.queries.row(first + t)[column] : 0;
  }
  if (by_channel) {
#pragma unroll
    for (int t = 0; t < kChunk; ++t) logs[t] = rule.log_decay(first + min(t, count - 1), head, channel);
#pragma unroll
    for (int t = 1; t < kChunk; ++t) logs[t] = logs[t - 1] + (t < count ? logs[t] : 0);
  }
  if (warp_index() == 0) {
    const int t = lane_index();
    float sum = t < count && !by_channel ? rule.log_decay(first + t, head, 0) : 0;
#pragma unroll
    for (int distance = 1; distance < kChunk; distance *= 2) {
      const float earlier = __shfl_up_sync(kAllLanes, sum, distance);
      if (t >= distance) sum += earlier;
    }
    if (t < kChunk) {
      head_logs[t] = sum;
      betas[t] = t < count ? rule.beta(first + t, head) : 0;
    }
  }
  __syncthreads();

  const float whole = logs[kChunk - 1] + head_logs[kChunk - 1];
  own.decays[channel] = __expf(whole);
#pragma unroll
  for (int t = 0; t < kChunk; ++t) {
    const float since_start = logs[t] + head_logs[t];
    own.keys[t][channel] = rounded(keys[t] * __expf(since_start));
    own.queries[t][channel] = rounded(queries[t] * __expf(since_start));
    own.late_keys[t][channel] = rounded(keys[t] * __expf(whole - since_start));
    // A channel's decay between two tokens goes into both factors, counted from the middle to keep them in range.
    const float since_middle = logs[t] - logs[kChunk / 2 - 1];
    factors[0][t][channel] = rounded(keys[t] * __expf(since_middle));
    factors[1][t][channel] = rounded(queries[t] * __expf(since_middle));
    factors[2][t][channel] = rounded(keys[t] * __expf(-since_middle));
  }
  __syncthreads();

  if (warp_index() < 2) {
    float products[2][4] = {};
#pragma unroll
    for (int i = 0; i < kDeltaHeadDim; i += 16) {
      const uint4 later = load_matrices(&factors[warp_index()][0][i] + rows_first(kStride));
      const uint4 earlier = load_matrices(&factors[2][0][i] + columns_first(kStride));
      mma(products[0], later, earlier.x, earlier.y);
      mma(products[1], later, earlier.z, earlier.w);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int t = lane_index() / 4 + i % 4 / 2 * 8;
      const int s = i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
      const float product = s <= t ? products[i / 4][i % 4] * __expf(head_logs[t] - head_logs[s]) : 0;
      if (warp_index() == 0) {
        recalls[t][s] = betas[t] * product;
      } else {
        own.attention[t][s] = rounded(product);
      }
    }
    __syncwarp();
  }
  if (threadIdx.x < kChunk) {  // a column of T each, by forward substitution
    float solved[kChunk];
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      solved[t] = t == threadIdx.x ? betas[t] : 0;
#pragma unroll
      for (int s = 0; s < t; ++s) solved[t] -= recalls[t][s] * solved[s];
      own.solver[t][threadIdx.x] = rounded(solved[t]);
    }
  }
  __syncthreads();
  auto* target = reinterpret_cast<uint4*>(all + head * gridDim.x + blockIdx.x);
  for (int i = threadIdx.x; i < kPreparedPieces; i += kDeltaHeadDim) target[i] = reinterpret_cast<uint4*>(&own)[i];
}

struct Stage {
  Prepared chunk;
  float values[kChunk][kScanValues + 4];
};

// Two of mma()'s results, side by side, as its first operand.
__device__ __forceinline__ uint4 as_operand(const float (&left)[4], const float (&right)[4]) {
  return {pack_bf16(left[0], left[1]), pack_bf16(left[2], left[3]), pack_bf16(right[0], right[1]),
          pack_bf16(right[2], right[3])};
}

// sums += a * the transpose of the 16 rows at `rows`.
__device__ __forceinline__ void add_product(float (&sums)[2][4], uint4 a, const Bf16* rows, int stride) {
  const uint4 b = load_matrices(rows + columns_first(stride));
  mma(sums[0], a, b.x, b.y);
  mma(sums[1], a, b.z, b.w);
}

// Grid x runs over runs of a head's values, and y over heads. Everything is transposed, so that a warp's 16 values are
// the rows of every product, and its part of the state stays in its registers.
__global__ void __launch_bounds__(kScanThreads)
    scan_kernel(const Prepared* all, Rows values, float* heads, bool starts_empty, Rows out) {
  extern __shared__ uint4 shared[];
  auto* stages = reinterpret_cast<Stage*>(shared);
  await_earlier_kernels();
  const int chunks = ceil_div(values.count, kChunk);
  const int first_column = blockIdx.y * kDeltaHeadDim + blockIdx.x * kScanValues;
  const auto start_copy = [&](int chunk) {
    if (chunk < chunks) {
      Stage& stage = stages[chunk % kStages];
      const auto* source = reinterpret_cast<const uint4*>(all + blockIdx.y * chunks + chunk);
#pragma unroll
      for (int i = threadIdx.x; i < kPreparedPieces; i += kScanThreads)
        copy_async(reinterpret_cast<uint4*>(&stage.chunk) + i, source + i, true);
#pragma unroll
      for (int i = 4 * threadIdx.x; i < kChunk * kScanValues; i += 4 * kScanThreads) {
        const int row = chunk * kChunk + i / kScanValues;
        copy_async(&stage.values[i / kScanValues][i % kScanValues],
                   values.row(min(row, values.count - 1)) + first_column + i % kScanValues, row < values.count);
      }
    }
    end_copy_group();
  };
  for (int chunk = 0; chunk < kStages - 1; ++chunk) start_copy(chunk);

  const int value = warp_index() * 16 + lane_index() / 4;  // and the one eight further
  const int pair = lane_index() % 4 * 2;
  const auto stored = [&](int octet, int half) {
    return reinterpret_cast<float2*>(heads + (first_column + value + 8 * half) * kDeltaHeadDim + 8 * octet + pair);
  };
  float state[kDeltaHeadDim / 8][4];
#pragma unroll
  for (int i = 0; i < kDeltaHeadDim / 4; ++i) {
    const float2 both = starts_empty ? float2{} : *stored(i / 2, i % 2);
    state[i / 2][i % 2 * 2] = both.x;
    state[i / 2][i % 2 * 2 + 1] = both.y;
  }

  for (int chunk = 0; chunk < chunks; ++chunk) {
    await_copy_groups<kStages - 2>();
    __syncthreads();
    start_copy(chunk + kStages - 1);
    const Stage& stage = stages[chunk % kStages];
    const Prepared& own = stage.chunk;

    float errors[2][4] = {};
    float outputs[2][4] = {};
#pragma unroll
    for (int i = 0; i < kDeltaHeadDim / 16; ++i) {
      const uint4 held = as_operand(state[2 * i], state[2 * i + 1]);
      add_product(errors, held, &own.keys[0][16 * i], kStride);
      add_product(outputs, held, &own.queries[0][16 * i], kStride);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i)
      errors[i / 4][i % 4] = stage.values[i / 4 * 8 + pair + i % 2][value + i % 4 / 2 * 8] - errors[i / 4][i % 4];
    float deltas[2][4] = {};
    add_product(deltas, as_operand(errors[0], errors[1]), own.solver[0], kSquareStride);
    const uint4 changes = as_operand(deltas[0], deltas[1]);
    add_product(outputs, changes, own.attention[0], kSquareStride);

#pragma unroll
    for (int i = 0; i < kDeltaHeadDim / 16; ++i) {
#pragma unroll
      for (int cell = 0; cell < 8; ++cell)
        state[2 * i + cell / 4][cell % 4] *= own.decays[16 * i + cell / 4 * 8 + pair + cell % 2];
      const uint4 keys = load_transposed(&own.late_keys[0][16 * i] + rows_first(kStride));
      mma(state[2 * i], changes, keys.x, keys.y);
      mma(state[2 * i + 1], changes, keys.z, keys.w);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = chunk * kChunk + i / 4 * 8 + pair + i % 2;
      if (row < out.count) out.row(row)[first_column + value + i % 4 / 2 * 8] = outputs[i / 4][i % 4];
    }
  }
#pragma unroll
  for (int i = 0; i < kDeltaHeadDim / 4; ++i)
    *stored(i / 2, i % 2) = {state[i / 2][i % 2 * 2], state[i / 2][i % 2 * 2 + 1]};
}

}  // namespace

// In spans that fit the scratch memory, and that end where a snapshot is taken.
void chunked_delta_rule(Queue queue, const Step& step, int first_row, const StepSegment& segment, const DeltaRule& rule,
                        Rows out) {
  const int heads = rule.value_heads();
  const int most_chunks =
      lesser<size_t>((queue.scratch_bytes - kScratchAlignment) / heads / sizeof(Prepared), kMostChunks);
  auto* prepared = queue.take<Prepared>(greater(most_chunks, 1) * heads);
  float* state = rule.state.of_slot(segment.slot);
  for (int done = 0; done < segment.rows;) {
    const int row = first_row + done;
    const SnapshotTarget snapshot = step.snapshot_from(row);
    const int rows = lesser(lesser(segment.rows - done, most_chunks * kChunk) - 1, snapshot.row - row) + 1;
    launch("preparing the delta rule", prepare_kernel, queue, dim3(ceil_div(rows, kChunk), heads), kDeltaHeadDim, 0,
           rule, row, rows, prepared);
    launch("the delta rule", scan_kernel, queue, dim3(kDeltaHeadDim / kScanValues, heads), kScanThreads,
           kStages * sizeof(Stage), prepared, rule.values.rows(row, rows), state, segment.position + done == 0,
           out.rows(row, rows));
    if (snapshot.row == row + rows - 1) {
      check(cudaMemcpyAsync(rule.state.in_snapshot(snapshot), state, sizeof(float) * heads * kDeltaStateFloats,
                            cudaMemcpyDefault, queue.stream),
            "taking a snapshot");
    }
    done += rows;
  }
}

}  // namespace tandem::cuda
