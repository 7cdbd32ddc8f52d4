// The formulas, with no rounding of activations and sums in double precision.

#include <cstring>
#include <vector>

#include "backend/cpu/kernels.h"
#include "backend/ops/attention.h"
#include "backend/ops/hyper_connections.h"
#include "backend/ops/moe.h"
#include "formats/pack.h"

namespace tandem::cpu {
namespace {

void encode(const float* x, int columns, std::byte* encoded) { std::memcpy(encoded, x, columns * sizeof(float)); }

float dot(const float* a, const float* b, int length) {
  double sum = 0;
  for (int i = 0; i < length; ++i) sum += static_cast<double>(a[i]) * b[i];
  return static_cast<float>(sum);
}

void multiply(const Tile& tile, TileSums& sums) {
  Matrix panel = tile.shape;
  std::vector<float> weights(round_up(panel.columns, kBlockColumns));
  for (int row = 0; row < tile.panel_count * kPanelRows; ++row) {
    panel.data = tile.panels[row / kPanelRows];
    unpack_row(panel, row % kPanelRows, weights.data());
    for (int token = 0; token < tile.tokens; ++token) {
      sums.of[token][row] =
          dot(weights.data(), reinterpret_cast<const float*>(tile.inputs[token]), tile.blocks * kBlockColumns);
    }
  }
}

double burst() {
  constexpr int kLength = 1024;
  constexpr int kRounds = 1024;
  float values[kLength] = {};
  for (int round = 0; round < kRounds; ++round) values[round] = dot(values, values, kLength);
  asm volatile("" : : "r"(values) : "memory");
  return 2.0 * kLength * kRounds;
}

constexpr FormatTable kFormats = [] {
  FormatTable table{};
  table.fill({kBlockColumns * sizeof(float), encode, multiply, burst});
  return table;
}();

void swiglu_all(const float* gate, const float* up, float limit, int length, float* out) {
  for (int i = 0; i < length; ++i) out[i] = swiglu(gate[i], up[i], limit);
}

void add_scaled(const float* x, float scale, int length, float* out) {
  for (int i = 0; i < length; ++i) out[i] += scale * x[i];
}

void widen_entry(const uint8_t* codes, const uint8_t* scales, int length, Bf16* out) {
  for (int i = 0; i < length; ++i) out[i] = to_bf16(decode_e4m3(codes[i]) * decode_e8m0(scales[i / kCacheScaleRun]));
}

void score_keys(const float* queries, int heads, int dim, const Bf16* const* keys, int count, float* scores) {
  float key_values[kMaxHeadDim + kMaxPositionalDim];
  for (int key = 0; key < count; ++key) {
    for (int i = 0; i < dim; ++i) key_values[i] = to_float(keys[key][i]);
    for (int head = 0; head < heads; ++head) scores[head * count + key] = dot(queries + head * dim, key_values, dim);
  }
}

void mix_values(const float* weights, int heads, int dim, const Bf16* const* values, int count, float* out) {
  for (int head = 0; head < heads; ++head) {
    for (int key = 0; key < count; ++key) {
      for (int i = 0; i < dim; ++i) out[head * dim + i] += weights[head * count + key] * to_float(values[key][i]);
    }
  }
}

float exponentiate(float* x, int length, float shift) {
  double sum = 0;
  for (int i = 0; i < length; ++i) {
    x[i] = std::exp(x[i] - shift);
    sum += x[i];
  }
  return static_cast<float>(sum);
}

// The state is [values, keys].
void delta_step(const DeltaToken& token, float* state, float* out) {
  for (int value = 0; value < kDeltaHeadDim; ++value, state += kDeltaHeadDim) {
    for (int key = 0; key < kDeltaHeadDim; ++key) state[key] *= token.decays[key];
    const float recalled = dot(state, token.key, kDeltaHeadDim);
    add_scaled(token.key, token.beta * (token.value[value] - recalled), kDeltaHeadDim, state);
    out[value] = token.scale * dot(state, token.query, kDeltaHeadDim);
  }
}

float read_memory(const std::byte* memory, int runs, size_t spacing, size_t length, size_t /*prefetch*/) {
  uint64_t checksum = 0;
  for (size_t offset = 0; offset < length; offset += sizeof checksum) {
    for (int run = 0; run < runs; ++run) checksum ^= load_as<uint64_t>(memory + run * spacing + offset);
  }
  return static_cast<float>(checksum);
}

}  // namespace

const Kernels kReferenceKernels{"reference", kFormats,   dot,          swiglu_all, add_scaled, widen_entry,
                                score_keys,  mix_values, exponentiate, delta_step, read_memory};

}  // namespace tandem::cpu
