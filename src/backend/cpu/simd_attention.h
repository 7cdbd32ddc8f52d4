#pragma once

#include "backend/cpu/query_block.h"
#include "backend/cpu/simd_vectors.h"

namespace tandem::cpu {

// QueryBlockKernels in FP32, written once for any `Isa`.
template <class Isa>
struct SimdAttention {
  using Vectors = SimdVectors<Isa>;
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kRows = QueryBlock::kRows;
  static constexpr int kKeys = QueryBlock::kKeys;
  // The sums that stay in registers: three vectors of rows, for this many keys or dimensions.
  static constexpr int kStrip = 3;
  static constexpr int kOutputs = kLanes / 2;
  static constexpr int kRun = 64;  // columns that are widened at a time, so that they stay in the first-level cache

  using Widened = float[kKeys][kRun];

  static void widen(const Bf16* const* rows, int first, int count, Widened& out) {
    for (int key = 0; key < kKeys; ++key) {
      for (int i = 0; i < count; i += kLanes) Vectors::store(&out[key][i], Isa::widen(rows[key] + first + i));
    }
  }

  // out[o][row] += sum over i of factors[o * OutputStep + i * InputStep] * in[i][row]
  template <int OutputStep, int InputStep>
  static void add_product(const float* factors, const float (*in)[kRows], int inputs, float (*out)[kRows], int outputs,
                          int rows) {
    for (int row = 0; row < rows; row += kStrip * kLanes) {
      for (int o = 0; o < outputs; o += kOutputs) {
        Floats sums[kOutputs * kStrip];
#pragma GCC unroll 24
        for (int cell = 0; cell < kOutputs * kStrip; ++cell)
          sums[cell] = Vectors::load(&out[o + cell / kStrip][row + cell % kStrip * kLanes]);
#pragma GCC unroll 2
        for (int i = 0; i < inputs; ++i) {
#pragma GCC unroll 24
          for (int cell = 0; cell < kOutputs * kStrip; ++cell) {
            sums[cell] += factors[(o + cell / kStrip) * OutputStep + i * InputStep] *
                          Vectors::load(&in[i][row + cell % kStrip * kLanes]);
          }
        }
#pragma GCC unroll 24
        for (int cell = 0; cell < kOutputs * kStrip; ++cell)
          Vectors::store(&out[o + cell / kStrip][row + cell % kStrip * kLanes], sums[cell]);
      }
    }
  }

  static void score(QueryBlock& block, const Bf16* const* keys) {
    alignas(64) Widened widened;
    memset(block.scores, 0, sizeof block.scores);
    for (int first = 0; first < block.key_dim; first += kRun) {
      const int count = lesser(kRun, block.key_dim - first);
      widen(keys, first, count, widened);
      add_product<kRun, 1>(widened[0], block.queries + first, count, block.scores, kKeys, block.rows);
    }
  }

  static void soften(QueryBlock& block) {
    for (int row = 0; row < block.rows; row += kLanes) {
      const Ints visible = load_as<Ints>(block.visible + row) - block.first_key;
      const Floats old_peak = Vectors::load(block.peaks + row);
      Floats peaks[2] = {old_peak, old_peak};
#pragma GCC unroll 2
      for (int key = 0; key < kKeys; ++key) {
        float* scores = &block.scores[key][row];
        const Floats score = key < visible ? Vectors::load(scores) * block.scale : Vectors::splat(-INFINITY);
        Vectors::store(scores, score);
        peaks[key % 2] = score > peaks[key % 2] ? score : peaks[key % 2];
      }
      // Every row sees the first key, so its peak is finite.
      const Floats peak = peaks[0] > peaks[1] ? peaks[0] : peaks[1];
      const Floats decay = Vectors::exp(old_peak - peak);
      Floats total = Vectors::load(block.totals + row) * decay;
#pragma GCC unroll 4
      for (auto& scores : block.scores) {
        const Floats weight = Vectors::exp(Vectors::load(scores + row) - peak);
        Vectors::store(scores + row, weight);
        total += weight;
      }
      Vectors::store(block.peaks + row, peak);
      Vectors::store(block.totals + row, total);
      if (Isa::sum(1 - decay) == 0) continue;
      for (int i = 0; i < block.value_dim; ++i)
        Vectors::store(&block.sums[i][row], Vectors::load(&block.sums[i][row]) * decay);
    }
  }

  static void mix(QueryBlock& block, const Bf16* const* values) {
    alignas(64) Widened widened;
    for (int first = 0; first < block.value_dim; first += kRun) {
      const int count = lesser(kRun, block.value_dim - first);
      widen(values, first, count, widened);
      add_product<1, kRun>(widened[0], block.scores, kKeys, block.sums + first, count, block.rows);
    }
  }
};

}  // namespace tandem::cpu
