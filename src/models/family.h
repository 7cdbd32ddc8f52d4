#pragma once

// Everything that is particular to a family of models. Each family's file returns one, and registry.cpp lists them.

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/gguf/description.h"
#include "models/model.h"

namespace tandem {

// Tensors that a checkpoint may hold although no layer reads them. Any other such tensor ends start-up.
struct SkippedTensors {
  std::vector<std::string_view> draft_prefixes;  // how the names of draft (MTP) tensors start
  // Where a draft is numbered like a further layer: parts of tensor names that only such a layer has.
  std::vector<std::string_view> draft_markers;
  std::vector<std::string_view> redundant_suffixes;
  std::vector<std::string_view> vision_prefixes;
};

struct FamilyChat {
  // Published configs omit some of these. Each counts where the tokenizer has it as one token.
  std::vector<std::string_view> end_of_turn;
  std::string_view sampling = "{}";  // as in generation_config.json, for checkpoints that recommend none
};

struct Family {
  std::string_view architecture;  // in config.json's `architectures`
  // A second name, such as that of the text model alone, or what transformers' save_pretrained() writes.
  std::optional<std::string_view> other_architecture;
  std::string_view model_type;
  // Checks the config, and declares the model's tensors, caches and activations to `parts`. Allocates nothing.
  std::unique_ptr<Model> (*build)(const Config& config, ModelParts& parts) = nullptr;
  // The config's top-level RoPE keys that `build` reads beyond rope_config.h's, with spaces between them. Any other is
  // refused. The default is what with_gqa() reads.
  std::string_view rope_keys = "rotary_dim rope_adjacent_pairs";
  GgufDescription gguf;
  SkippedTensors skipped;
  FamilyChat chat;

  [[nodiscard]] bool is_named(std::string_view name) const {
    return architecture == name || other_architecture == name;
  }
};

}  // namespace tandem
