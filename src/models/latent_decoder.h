#pragma once

// What the families have in common that are built as DeepSeek-V3 is: multi-head latent attention (MLA), perhaps with an
// indexer, and routed experts beside a shared one.

#include <vector>

#include "layers/mla.h"
#include "models/family.h"

namespace tandem {

// The indexer's part of the spec.
MlaSpec read_indexer(const Config& config, const char* norm_dtype);

// Fills in the sizes, the norms' epsilon and the storage, and scales scores by the width of a head.
void read_mla(const Config& config, const ModelParts& parts, int rotated_dimensions, MlaSpec& attention);

// Reads the rest of `attention` from the config. `reuses_selection` is by layer, or empty if no layer does.
std::unique_ptr<Model> build_with_latent_attention(const Config& config, ModelParts& parts, MlaSpec attention,
                                                   const std::vector<bool>& reuses_selection = {});

// All of such a family but its names, its `build` and its chat.
Family latent_family();
// A family that has its own GgufDescription::complete_config calls this first.
void complete_latent_config(const Gguf& file, const Config& own, nlohmann::json& config);

}  // namespace tandem
