#pragma once

#include "cli/settings.h"
#include "hub/hub.h"

// The steps that commands take before they start an engine.
namespace tandem {

// Every connection holds a descriptor, and a benchmark opens more than the usual soft limit of 1,024.
void raise_open_file_limit();

// Holds the flags against the hardware, and logs those that will not do what they say. Throws Error.
void review_flags(const Settings& settings);

// The revision and cache for the model, and for the source of its experts or its tokenizer.
HubOptions model_hub(const Settings& settings);
HubOptions other_hub(const Settings& settings, const std::string& source);

// Downloads the model if need be.
ResolvedModel find_model(const Settings& settings);

// Where the tokenizer and the chat template come from: --tokenizer-path, or else `model`.
ResolvedModel find_tokenizer(const Settings& settings, const ResolvedModel& model);

EngineOptions engine_options(const Settings& settings, const ResolvedModel& model);

DraftOptions draft_options(const Settings& settings, bool may_download);

}  // namespace tandem
