#pragma once

// Checks of flags and leftover tensors against the headers, once a model has declared what it reads.

#include "checkpoint/config.h"
#include "engine/options.h"
#include "models/model.h"

namespace tandem {

// The bits of --kt-method AMXINT4 or AMXINT8, or else 0. Throws for a method that Tandem does not read.
int converted_bits(const EngineOptions& options);

// Throws if --kt-method or --quantization contradicts the files.
void check_declared_formats(const EngineOptions& options, const Config& config, const ModelParts& parts);

// Logs what is skipped. Throws for a tensor that the model does not know, as it may change the maths, and for layers
// that the config does not count, unless the user's overrides leave them out.
void check_leftovers(const Config& config, const ModelParts& parts, bool has_draft_head);

}  // namespace tandem
