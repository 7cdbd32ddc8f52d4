#include "models/leftovers.h"

#include <algorithm>

#include "checkpoint/layer_names.h"
#include "models/config_checks.h"
#include "models/registry.h"
#include "weights/published.h"

namespace tandem {

Leftovers::Leftovers(const Config& config, std::span<const std::string> tensors)
    : skipped_(find_family(config).skipped), layers_(config.integer("num_hidden_layers", 1, kMaxLayers)) {
  for (const std::string& tensor : tensors) {
    const auto has = [&](std::string_view marker) { return tensor.find(marker) != std::string::npos; };
    const int layer = layer_of_tensor(tensor);
    if (layer >= layers_ && (has(kGgufDraftMarker) || std::ranges::any_of(skipped_.draft_markers, has)))
      first_draft_layer_ = std::min(first_draft_layer_, layer);
  }
}

Leftover Leftovers::judge(std::string_view tensor) const {
  const auto starts_with = [&](std::string_view prefix) { return tensor.starts_with(prefix); };
  const auto ends_with = [&](std::string_view suffix) { return tensor.ends_with(suffix); };
  if (std::ranges::any_of(skipped_.vision_prefixes, starts_with)) return Leftover::kVision;
  const int layer = layer_of_tensor(tensor);
  if (layer >= first_draft_layer_ || std::ranges::any_of(skipped_.draft_prefixes, starts_with)) return Leftover::kDraft;
  if (layer >= layers_) return Leftover::kBeyondLastLayer;
  // The config has what the two RoPE tensors say.
  const bool redundant = tensor == kGgufRopeTensor || ends_with("rotary_emb.inv_freq") ||
                         is_calibration_tensor(tensor) || std::ranges::any_of(skipped_.redundant_suffixes, ends_with);
  return redundant ? Leftover::kRedundant : Leftover::kUnknown;
}

}  // namespace tandem
