#pragma once

// What DeepSeek-V4 and V4.1 have in common, under DeepSeek's own tensor names: attention over a window and compressed
// entries, routed experts beside a shared one, and hyper-connections.

#include "layers/compressed_attention.h"
#include "models/decoder.h"
#include "models/family.h"

namespace tandem {

// Has no entries yet.
CompressedAttentionSpec read_compressed_attention(const Config& config);
// For each layer: the tokens per compressed entry, or 0 where it has only its window. The drafts' are left out.
std::vector<int> ratios_of_layers(const Config& config, std::vector<int> ratios);

// Lacks its connections, and refers to `config` and `parts`. The first `hash_layers` choose their experts by token id.
DecoderSpec compressed_decoder(const Config& config, ModelParts& parts, std::vector<CompressedAttentionSpec> by_layer,
                               int hash_layers);

// All of such a family but its names and its `build`.
Family compressed_family();
// A family that has its own GgufDescription::complete_config calls this first.
void complete_compressed_config(const Gguf& file, const Config& own, nlohmann::json& config);

}  // namespace tandem
