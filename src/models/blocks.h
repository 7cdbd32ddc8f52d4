#pragma once

// Blocks of a decoder that several families configure in the same way.

#include "models/decoder.h"

namespace tandem {

Rotation read_rotation(const Config& config, DenseWeights& weights, int dimensions, bool adjacent);

// Heads, sizes and the usual scale.
GroupedAttentionSpec read_grouped_attention(const Config& config, QueryKeyNorm norm, double default_epsilon);
// A decoder with that attention, still without its feed-forward block. The config says how much of a head is rotated,
// or else `default_rotated_share` does.
DecoderSpec with_grouped_attention(const Config& config, ModelParts& parts, const GroupedAttentionSpec& attention,
                                   double default_rotated_share = 1);

// `module` is what a quantiser's list of exclusions would call it.
MlpSpec read_mlp(const Config& config, std::string_view width_key, std::string_view module);
Mlp dense_mlp(const Config& config, ModelParts& parts, const std::string& layer_prefix);

// Sigmoid scores, chosen under `bias`.
RouterSpec biased_router(const Config& config, ModelParts& parts, std::string module, const std::string& bias,
                         int experts);

// DeepSeek-V3's: a dense MLP in the first layers, and then routed experts beside a shared one.
FeedForward deepseek_feed_forward(const Config& config, ModelParts& parts, int layer, const std::string& layer_prefix);

}  // namespace tandem
