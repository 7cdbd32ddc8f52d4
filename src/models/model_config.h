#pragma once

// The config that a family reads: a checkpoint's own, with the user's overrides.

#include <filesystem>
#include <string_view>

#include "checkpoint/config.h"

namespace tandem {

class Gguf;

// Of a folder or a GGUF file. Throws for a GGUF whose architecture has no family.
Config read_model_config(const std::filesystem::path& model);
Config read_model_config(const Gguf& gguf);

// Applies --json-model-override-args, a JSON object or empty. As in SGLang, each key replaces the config's, except
// that rope_scaling and rope_parameters are merged into the model's own, which rope_section() does.
Config with_overrides(const Config& config, std::string_view overrides);
// The overrides that with_overrides() applied.
Config overrides_in(const Config& config);

}  // namespace tandem
