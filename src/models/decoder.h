#pragma once

// The usual transformer: under model.layers.N, attention and a feed-forward block, each after a norm and added to the
// state. A family supplies the two blocks.

#include <functional>
#include <variant>

#include "layers/feed_forward.h"
#include "layers/grouped_attention.h"
#include "layers/latent_attention.h"
#include "models/model.h"

namespace tandem {

using AttentionBlock = std::variant<GroupedAttention, LatentAttention>;
using FeedForward = std::variant<Mlp, Moe>;

struct DecoderSpec {
  float epsilon = 0;
  const char* norm_dtype = "BF16";
  float embedding_factor = 1;
  float residual_factor = 1;
  float logit_factor = 1;
  std::function<AttentionBlock(const std::string& prefix)> attention;
  std::function<FeedForward(int layer, const std::string& layer_prefix)> feed_forward;
};

std::unique_ptr<Model> build_decoder(const Config& config, ModelParts& parts, const DecoderSpec& spec);

}  // namespace tandem
