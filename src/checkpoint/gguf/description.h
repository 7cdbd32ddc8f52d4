#pragma once

// Reads a GGUF as the checkpoint that it was converted from, so that a family knows only config.json's keys and the
// published tensor names. What most families have in common is built in, and a description adds the rest.

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string_view>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/config.h"

namespace tandem {

class Gguf;

// A GGUF's draft (MTP) layer is the one with tensors that have this in their names.
inline constexpr std::string_view kGgufDraftMarker = ".nextn.";
// Llama 3's RoPE scaling, which llama.cpp's converter stores as a divisor for each frequency. It becomes a part of the
// config, as rope_scaling.frequency_divisors.
inline constexpr const char* kGgufRopeTensor = "rope_freqs.weight";

struct GgufName {
  std::string_view published;
  std::string_view gguf;
};

struct GgufDescription {
  std::string_view architecture;  // general.architecture; empty if its GGUFs are another family's
  // Numbers in the metadata, without the architecture's prefix. Each replaces the built-in meaning of its GGUF key.
  // One without a published name is left to `complete_config`.
  std::vector<GgufName> keys;
  // A JSON object of config values that hold unless the metadata gives others.
  std::string_view defaults = "{}";
  // Optional. Adds to `config` what is no plain renaming. `own` is the metadata without the architecture's prefix.
  void (*complete_config)(const Gguf& file, const Config& own, nlohmann::json& config) = nullptr;

  // Both names lack ".weight" or ".bias", unless the published name has neither. Routed experts need no entry.
  std::vector<GgufName> tensors;
  std::vector<GgufName> layer_tensors;  // after "model.layers.N." or "layers.N.", and after "blk.N."
};

// What the model's config.json would say, but for `architectures` and `model_type`. Throws for metadata that would
// change the maths and has no translation.
Config config_of_gguf(const Gguf& file, const GgufDescription& description);

// A view of `gguf` whose tensors also answer to their published names. Both arguments must outlive it.
std::unique_ptr<Checkpoint> with_published_names(Checkpoint& gguf, const GgufDescription& description);

}  // namespace tandem
