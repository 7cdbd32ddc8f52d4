// The formulas, with no rounding of activations and sums in double precision.

#include <cstring>

#include "backend/cpu/kernels.h"
#include "backend/operations.h"

namespace tandem::cpu {
namespace {

void encode(const float* x, int columns, std::byte* encoded) { std::memcpy(encoded, x, columns * sizeof(float)); }

float dot(const float* a, const float* b, int length) {
  double sum = 0;
  for (int i = 0; i < length; ++i) sum += static_cast<double>(a[i]) * b[i];
  return static_cast<float>(sum);
}

template <class F>
void multiply(const Tile& tile, TileSums& sums) {
  for (int row = 0; row < tile.panel_count * kPanelRows; ++row) {
    double totals[kTileTokens] = {};
    for (int column = 0; column < tile.blocks * kBlockColumns; ++column) {
      const double weight = weight_at<F>(tile.panels[row / kPanelRows], tile.columns, row % kPanelRows, column);
      for (int token = 0; token < tile.tokens; ++token) {
        totals[token] += weight * reinterpret_cast<const float*>(tile.inputs[token])[column];
      }
    }
    for (int token = 0; token < tile.tokens; ++token) sums.of[token][row] = static_cast<float>(totals[token]);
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

template <class F>
constexpr FormatKernels kFormat{kBlockColumns * sizeof(float), encode, multiply<F>, burst};

void swiglu_all(const float* gate, const float* up, float limit, int length, float* out) {
  for (int i = 0; i < length; ++i) out[i] = swiglu(gate[i], up[i], limit);
}

void add_scaled(const float* x, float scale, int length, float* out) {
  for (int i = 0; i < length; ++i) out[i] += scale * x[i];
}

void score_keys(const float* queries, int heads, int dim, const Bf16* const* keys, int count, float* scores) {
  float key_values[kMaxHeadDim];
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

float read_memory(const std::byte* memory, int streams, size_t spacing, size_t length, size_t /*prefetch*/) {
  uint64_t checksum = 0;
  for (size_t offset = 0; offset < length; offset += sizeof checksum) {
    for (int stream = 0; stream < streams; ++stream) checksum ^= load_as<uint64_t>(memory + stream * spacing + offset);
  }
  return static_cast<float>(checksum);
}

}  // namespace

const Kernels kReferenceKernels{"reference", {kFormat<Bf16Format>, kFormat<Fp8Format>, kFormat<Mxfp4Format>},
                                dot,         swiglu_all,
                                add_scaled,  score_keys,
                                mix_values,  exponentiate,
                                read_memory};

}  // namespace tandem::cpu
