#pragma once

// A transformer's decoder. Each layer has an attention block and a feed-forward block, and a connection leads to each
// block and to the LM head. A family supplies the blocks, and any connections but the usual pre-norm ones.

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "checkpoint/config.h"
#include "layers/block.h"
#include "layers/connection.h"
#include "layers/ngram_memory.h"
#include "models/model.h"

namespace tandem {

// Each builds a part of one layer, which may be of another kind in each layer. `prefix` is like "model.layers.N.".
using BlockBuilder = std::function<std::unique_ptr<Block>(int layer, const std::string& prefix)>;
using ConnectionBuilder = std::function<std::unique_ptr<Connection>(const std::string& prefix)>;
using MemoryBuilder = std::function<std::optional<NgramMemory>(int layer, const std::string& prefix)>;

// One layer, of a model or of a draft head. `state` is the residuals, x a block's input, and y its output.
struct DecoderLayer {
  std::unique_ptr<Connection> to_attention;
  std::unique_ptr<Block> attention;
  std::unique_ptr<Connection> to_feed_forward;
  std::unique_ptr<Block> feed_forward;

  // For a draft head, whose layers neither guess nor are tapped. The first may have no block before it.
  void attend(const Pass& pass, Rows earlier_y, Rows state, Rows x, Rows y) const {
    to_attention->advance(pass, earlier_y, state, x);
    attention->forward(pass, x, y);
  }
  void finish(const Pass& pass, Rows state, Rows x, Rows y) const {
    pass.sum_over_ranks(y);
    to_feed_forward->advance(pass, y, state, x);
    feed_forward->forward(pass, x, y);
    pass.sum_over_ranks(y);
  }
};

// The modules of an MTP layer. Its blocks come from the decoder's builders, as the layer after the last.
struct MtpSpec {
  std::string layer;  // the prefix
  std::string embedding_norm;
  std::string state_norm;
  std::string projection;  // of the embedding and the state together, or else of the embedding
  std::string final_norm;
  Storage storage;  // of the projections
  // Only for one with kResiduals residuals, which has no final_norm.
  std::string state_projection;  // if it is `projection`, that has the two side by side
  bool normalizes_together = false;
  std::function<std::unique_ptr<Connection>()> to_head;
};

struct DecoderSpec {
  float epsilon = 0;                // of the RMS norms
  const char* norm_dtype = "BF16";  // as published, for dummy weights
  float embedding_factor = 1;
  float residual_factor = 1;  // on each block's output
  float logit_factor = 1;
  BlockBuilder attention;
  BlockBuilder feed_forward;

  const char* embedding = "model.embed_tokens";
  const char* lm_head = "lm_head";
  const char* layers = "model.layers.";
  // For a model with kResiduals residuals, which all start as the embedding. They are called in the model's order.
  ConnectionBuilder to_attention;
  ConnectionBuilder to_feed_forward;
  std::function<std::unique_ptr<Connection>()> to_head;
  MemoryBuilder memory;  // optional: what adds to the residuals before a layer
  std::optional<MtpSpec> mtp;
  // Optional, for a draft head of another kind. It gives null if the checkpoint has none.
  std::function<std::unique_ptr<DraftHead>(const Vocabulary& vocabulary)> draft_head;
};

// The builders are called before it returns, so they may refer to the caller's variables.
std::unique_ptr<Model> build_decoder(const Config& config, ModelParts& parts, DecoderSpec spec);

}  // namespace tandem
