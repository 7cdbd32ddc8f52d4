#pragma once

// The inner loops, which are all that differs between instruction sets.

#include <array>
#include <cstddef>
#include <string_view>

#include "backend/cpu/query_block.h"
#include "backend/ops/linear_attention.h"
#include "formats/packed_layout.h"

namespace tandem::cpu {

inline constexpr int kTilePanels = 4;  // one core reads RAM fastest over several runs
inline constexpr int kTileRows = kTilePanels * kPanelRows;
inline constexpr int kTileTokens = 32;

// The unit of a CPU matrix product: up to four panels of 16 weight rows, times up to 32 tokens. It only points to them.
struct Tile {
  const std::byte* panels[kTilePanels] = {};
  int panel_count = 0;
  Matrix shape;                               // of the panels
  int blocks = 0;                             // how many of theirs to use
  size_t next_panel_offset = 0;               // from each panel to the one likely read after it, for prefetching
  const std::byte* inputs[kTileTokens] = {};  // encoded
  int tokens = 0;
};

struct alignas(64) TileSums {
  float of[kTileTokens][kTileRows];
};

// The matrix product for one weight format on one instruction set.
struct FormatKernels {
  // Activations are encoded block by block, into the form that multiply() wants.
  int encoded_block_bytes;
  void (*encode)(const float* x, int columns, std::byte* encoded);
  void (*multiply)(const Tile& tile, TileSums& sums);
  // Runs this format's multiply-add instruction flat out. Returns how many operations that was.
  double (*burst)();
};

using FormatTable = std::array<FormatKernels, kFormatCount>;

// One token's inputs to one head of a DeltaRule.
struct DeltaToken {
  const float* query;
  const float* key;
  const float* value;
  const float* decays;  // by key channel
  float beta;
  float scale;
};

// All inner loops of one instruction set, chosen once at start-up. Lengths are multiples of 16.
struct Kernels {
  const char* name;
  FormatTable formats;
  float (*dot)(const float* a, const float* b, int length);
  void (*swiglu)(const float* gate, const float* up, float limit, int length, float* out);
  // out += scale * x
  void (*add_scaled)(const float* x, float scale, int length, float* out);
  // The E4M3 part of a cache entry, with an E8M0 scale for each kCacheScaleRun codes.
  void (*widen_entry)(const uint8_t* codes, const uint8_t* scales, int length, Bf16* out);
  // scores[head, key] = queries[head] . keys[key]
  void (*score_keys)(const float* queries, int heads, int dim, const Bf16* const* keys, int count, float* scores);
  // out[head] += sum of weights[head, key] * values[key]
  void (*mix_values)(const float* weights, int heads, int dim, const Bf16* const* values, int count, float* out);
  // x <- exp(x - shift), for x <= shift and any length. Returns the sum.
  float (*exponentiate)(float* x, int length, float shift);
  // `state` is one head's, in an order that is this function's own.
  void (*delta_step)(const DeltaToken& token, float* state, float* out);
  // Reads `runs` runs of `length` bytes, `spacing` apart, and returns a checksum.
  float (*read_memory)(const std::byte* memory, int runs, size_t spacing, size_t length, size_t prefetch);

  QueryBlockKernels query_block{};             // the reference has none, and attends a token at a time
  const FormatTable* batch_formats = nullptr;  // optional, as are its entries: faster from a few tokens on

  [[nodiscard]] const FormatKernels& of(Format format, int tokens) const {
    constexpr int kLeastBatch = 4;
    const auto tag = static_cast<size_t>(format);
    const bool batched = batch_formats != nullptr && tokens >= kLeastBatch && (*batch_formats)[tag].multiply != nullptr;
    return (batched ? *batch_formats : formats)[tag];
  }
};

extern const Kernels kReferenceKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx2IntelKernels;  // which "avx2" means on those processors
extern const Kernels kAvx512Kernels;
// These take the place of parts of AVX-512's, and soften with its kernel.
extern const FormatTable kAvx512Bf16Formats;
extern const QueryBlockKernels kAvx512Bf16QueryBlock;
extern const FormatTable kAmxFormats;
extern const QueryBlockKernels kAmxQueryBlock;

// "auto" is the fastest that this processor runs. Throws for an unknown name, or one that it cannot run.
const Kernels& choose_kernels(std::string_view name);

}  // namespace tandem::cpu
