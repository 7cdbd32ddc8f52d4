#pragma once

// DSpark, the draft head of DeepSeek-V4-Flash-0731 and its successors. Three layers draft a block of tokens in one
// pass. Their windows hold keys made from the model's states, which the model's own pass stores.

#include "checkpoint/gguf/gguf.h"
#include "models/compressed_decoder.h"

namespace tandem {

struct DsparkSpec {
  CompressedAttentionSpec attention;  // of a layer that has only its window
  // dspark_target_layer_ids name the residuals that leave those layers, or else those that enter them.
  bool targets_leave = false;
  const char* markov_embedding;
  const char* markov_head;
  // As in DecoderSpec; the last gets the prefix of the last layer.
  ConnectionBuilder to_attention;
  ConnectionBuilder to_feed_forward;
  ConnectionBuilder to_head;
};

// Null if the checkpoint has none.
std::unique_ptr<DraftHead> build_dspark(const Config& config, ModelParts& parts, const DsparkSpec& spec,
                                        const Vocabulary& vocabulary);

// The keys of config.json that describe the head in a GGUF of its own. There are none if it is no DSpark.
Config dspark_config_of(const Gguf& file);

}  // namespace tandem
