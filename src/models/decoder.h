#pragma once

// The usual pre-norm transformer. Each layer, under model.layers.N, has an attention block and a feed-forward block.
// Each block reads the normalised residual, and its output is added to the residual. A family supplies the blocks.

#include <functional>
#include <memory>
#include <string>

#include "checkpoint/config.h"
#include "layers/block.h"
#include "models/model.h"

namespace tandem {

// Builds one layer's block, which may be of another kind in each layer. `prefix` is "model.layers.N.".
using BlockBuilder = std::function<std::unique_ptr<Block>(int layer, const std::string& prefix)>;

struct DecoderSpec {
  float epsilon = 0;                // of the RMS norms
  const char* norm_dtype = "BF16";  // as published, for dummy weights
  float embedding_factor = 1;
  float residual_factor = 1;  // on each block's output
  float logit_factor = 1;
  BlockBuilder attention;
  BlockBuilder feed_forward;
};

// The builders are called before it returns, so they may refer to the caller's variables.
std::unique_ptr<Model> build_decoder(const Config& config, ModelParts& parts, const DecoderSpec& spec);

}  // namespace tandem
