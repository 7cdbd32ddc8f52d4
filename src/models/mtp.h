#pragma once

// Multi-token prediction (MTP): a draft head that is one more layer of its model's kind.

#include "models/decoder.h"

namespace tandem {

// The usual one, which is numbered like a further layer.
MtpSpec appended_mtp(const Config& config);
// One with kResiduals residuals, as a GGUF holds it after that prefix. The family adds to_head.
MtpSpec joined_mtp(const std::string& layer);

// Null if the checkpoint has none. `state` and `block_input` are the decoder's, in which its passes leave their
// results.
std::unique_ptr<DraftHead> build_mtp(const Config& config, ModelParts& parts, const DecoderSpec& spec,
                                     const Vocabulary& vocabulary, Activation state, Activation block_input);

}  // namespace tandem
