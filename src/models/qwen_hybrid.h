#pragma once

// What Qwen's families with linear attention have in common. Three layers in four have Gated DeltaNet, and the fourth
// has grouped-query attention with an output gate. The experts are Qwen3-MoE's, beside a shared one with a gate.

#include "layers/block_indexer.h"
#include "models/decoder.h"
#include "models/family.h"

namespace tandem {

struct QwenHybrid {
  bool dense = false;
  bool fuses_projections = false;  // as in GatedDeltaNetSpec, like the next
  bool gates_by_silu = true;
  BlockIndexerSpec indexer;  // optional
};

// The result refers to `config` and `parts`.
DecoderSpec qwen_hybrid_decoder(const Config& config, ModelParts& parts, const QwenHybrid& kind);

// Completes a family that has its names and its `build`.
Family qwen_hybrid_family(Family family, std::string_view in_gguf);
// A family that has its own GgufDescription::complete_config calls this first.
void complete_qwen_hybrid_config(const Gguf& file, const Config& own, nlohmann::json& config);

}  // namespace tandem
