#pragma once

// Settings of n-gram tables that both families with them share.

#include <nlohmann/json_fwd.hpp>

#include "checkpoint/config.h"
#include "layers/ngram_hash.h"

namespace tandem {

inline constexpr int kMaxNgramTokens = 8;
inline constexpr int kMaxHeadsPerNgram = 64;
// llama.cpp's converter puts all of a model's tables into this one.
inline constexpr const char* kGgufNgramModule = "per_layer_token_embd";

// Copies the hashes' constants from a GGUF's metadata to its config, and reads those of its `index`-th table again.
void complete_ngram_config(const Config& own, nlohmann::json& config);
NgramHash read_gguf_hash(const Config& config, int index, int ngram_tokens, int heads);

}  // namespace tandem
