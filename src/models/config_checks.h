#pragma once

// Reading config.json so that nothing which changes a model's maths is passed over.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config.h"
#include "formats/packed_layout.h"

namespace tandem {

inline constexpr int kMaxLayers = 512;
inline constexpr int kMaxHeads = 1024;
inline constexpr int kMaxWidth = 1 << 18;
inline constexpr int kMaxVocabulary = 1 << 22;

// A positive multiple of `multiple`, up to `max`.
int read_multiple(const Config& config, std::string_view key, int multiple, int max, std::optional<int> fallback = {});
float read_positive(const Config& config, std::string_view key, std::optional<double> fallback = {});

// Each throws unless the key is absent or has this value.
void require_text(const Config& config, std::string_view key, const std::string& value);
void require_flag(const Config& config, std::string_view key, bool value);
void require_integer(const Config& config, std::string_view key, int value);

// The layers that a key lists, in ascending order and counted from 0. The key itself counts from `first`.
std::vector<int> read_layer_list(const Config& config, std::string_view key, int first = 0);
// For a key that gives the tokens in a block: the power of two that it is, up to a page's.
int read_block_shift(const Config& config, std::string_view key);
// The one limit of a GGUF, which has a limit for each layer and kind of expert. `own` is as in GgufDescription.
double read_gguf_swiglu_limit(const Config& own);

int read_hidden(const Config& config);

}  // namespace tandem
