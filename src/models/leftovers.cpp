#include "models/leftovers.h"

#include <charconv>

#include "models/config_checks.h"
#include "weights/published.h"

namespace tandem {
namespace {

// The N of "layers.N." or "blk.N.", or -1.
int layer_of(std::string_view tensor) {
  int layer = -1;
  for (const std::string_view marker : {"layers.", "blk."}) {
    if (const size_t at = tensor.find(marker); at != std::string_view::npos) {
      std::from_chars(tensor.data() + at + marker.size(), tensor.data() + tensor.size(), layer);
    }
  }
  return layer;
}

}  // namespace

Leftover judge_leftover(const Config& config, std::string_view tensor) {
  if (tensor.starts_with("mtp.")) return Leftover::kDraft;
  if (const int past = layer_of(tensor) - config.integer("num_hidden_layers", 1, kMaxLayers); past >= 0) {
    return past < config.integer("num_nextn_predict_layers", 0, kMaxLayers, 0) ? Leftover::kDraft
                                                                               : Leftover::kBeyondLastLayer;
  }
  const bool redundant = tensor == "lm_head.weight" ||  // beside a tied embedding
                         tensor.ends_with("rotary_emb.inv_freq") ||
                         tensor.ends_with(".attn_kv_b.weight") ||  // beside its two halves
                         is_calibration_tensor(tensor);
  return redundant ? Leftover::kRedundant : Leftover::kUnknown;
}

}  // namespace tandem
