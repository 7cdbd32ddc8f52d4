#pragma once

// Blocks of a decoder that several families configure in the same way.

#include <memory>
#include <string>
#include <string_view>

#include "checkpoint/gguf/description.h"
#include "layers/expert_sources.h"
#include "layers/gqa.h"
#include "layers/hyper_connection.h"
#include "layers/moe.h"
#include "models/decoder.h"

namespace tandem {

// Heads and sizes, with scores scaled by 1 / sqrt(head_dim).
GqaSpec read_gqa(const Config& config, QueryKeyNorm norm, double default_epsilon);
// The config says what share of a head is rotated, or else `default_rotated_share` does.
BlockBuilder gqa_builder(const Config& config, ModelParts& parts, const GqaSpec& attention,
                         double default_rotated_share);
// A decoder with that attention in every layer, still without its feed-forward block.
DecoderSpec with_gqa(const Config& config, ModelParts& parts, const GqaSpec& attention,
                     double default_rotated_share = 1);

// Whether each layer has linear attention. `other_types` is the names of the others' in layer_types, with spaces
// between.
std::vector<bool> read_linear_layers(const Config& config, std::string_view other_types);

HyperConnectionSpec read_hyper_connections(const Config& config);
// Adds their keys, and the tensors that they have in a layer.
void describe_hyper_connections(GgufDescription& gguf);

// The sizes of an MLP or of one expert. `module` is as for read_storage().
MlpSpec read_mlp(const Config& config, std::string_view width_key, std::string_view module);
// The MLP under `layer_prefix`mlp.
std::unique_ptr<Block> dense_mlp(const Config& config, ModelParts& parts, const std::string& layer_prefix,
                                 float swiglu_limit = INFINITY);

// Routed experts that are chosen by the softmax of the matrix `router`. With `normalize`, a token's weights sum to 1.
std::unique_ptr<Block> softmax_moe(const Config& config, ModelParts& parts, std::string router, bool normalize,
                                   const ExpertNames& names, std::string_view width_key,
                                   std::optional<Mlp> shared = {});
// Whether Qwen's config gives this layer a dense MLP instead.
bool is_dense_qwen_layer(const Config& config, int layer);

// Sigmoid scores. The tensor `bias` is added to choose the experts, and has no part in their weights.
RouterSpec biased_router(const Config& config, ModelParts& parts, std::string module, const std::string& bias,
                         int experts);

// DeepSeek-V3's routed experts, beside a shared one.
std::unique_ptr<Block> deepseek_moe(const Config& config, ModelParts& parts, int layer, const std::string& layer_prefix,
                                    float swiglu_limit = INFINITY);
// Those, after a dense MLP in the first layers.
std::unique_ptr<Block> deepseek_feed_forward(const Config& config, ModelParts& parts, int layer,
                                             const std::string& layer_prefix);

}  // namespace tandem
