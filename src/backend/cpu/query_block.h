#pragma once

#include "backend/ops/attention.h"

namespace tandem::cpu {

// Attention for a prompt, as in FlashAttention: a block of queries meets the keys a tile at a time, so that a key is
// read once for the block. A row is one head of one token. Rows are the last dimension of every array, so they lie in
// the lanes of a vector, and neither product nor the softmax needs a sum across lanes.
struct alignas(64) QueryBlock {
  static constexpr int kRows = 96;  // whole strips of every instruction set
  static constexpr int kKeys = 64;  // in a tile
  static constexpr int kMaxKeyDim = kMaxHeadDim + kMaxPositionalDim;

  float queries[kMaxKeyDim][kRows];
  float scores[kKeys][kRows];  // of the tile at hand, and then their weights
  float sums[kMaxHeadDim][kRows];
  float peaks[kRows];
  float totals[kRows];
  int32_t visible[kRows];  // how many keys each row sees, from the first

  // For Bf16Attention: the queries in BF16, with two dimensions to a word.
  uint32_t query_pairs[kMaxKeyDim / 2][kRows];

  int rows;  // the others have queries of zero, and are not read afterwards
  int key_dim;
  int value_dim;
  float scale;
  int first_key;  // of the tile at hand
};

// The three parts of a tile's work, in order. `keys` and `values` are QueryBlock::kKeys rows.
struct QueryBlockKernels {
  void (*score)(QueryBlock& block, const Bf16* const* keys) = nullptr;
  void (*soften)(QueryBlock& block) = nullptr;  // masks, advances the running softmax and rescales the sums
  void (*mix)(QueryBlock& block, const Bf16* const* values) = nullptr;
};

}  // namespace tandem::cpu
