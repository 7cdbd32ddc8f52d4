#include "engine/checkpoint_checks.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <climits>
#include <string_view>

#include "base/error.h"
#include "base/log.h"

namespace tandem {
namespace {

bool any_is_named(const std::set<Format>& formats, std::string name) {
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::toupper(c); });
  return std::ranges::any_of(formats, [&](Format format) { return name == name_of(format); });
}

std::string names_of(const std::set<Format>& formats) {
  std::string names;
  for (const Format format : formats) names += (names.empty() ? "" : " and ") + std::string(name_of(format));
  return names;
}

// The N of "layers.N.", or -1.
int layer_of(std::string_view tensor) {
  constexpr std::string_view kMarker = "layers.";
  int layer = -1;
  if (const size_t at = tensor.find(kMarker); at != std::string_view::npos) {
    std::from_chars(tensor.data() + at + kMarker.size(), tensor.data() + tensor.size(), layer);
  }
  return layer;
}

}  // namespace

void check_declared_formats(const EngineOptions& options, const ModelParts& parts) {
  std::set<Format> formats = parts.experts.formats();
  if (options.expert_method && !formats.empty() && !any_is_named(formats, *options.expert_method)) {
    fail("--kt-method {} contradicts {}, whose experts are {} ({}); correct the flag or leave it out",
         *options.expert_method, parts.expert_checkpoint.location(), names_of(formats),
         parts.experts.layer(0).experts[0].gate.codes->name);
  }
  for (const Matrix& matrix : parts.weights.matrices()) formats.insert(matrix.format);
  if (options.quantization && !any_is_named(formats, *options.quantization)) {
    fail("--quantization {} contradicts the weights, which are {} and are never requantised; leave the flag out",
         *options.quantization, names_of(formats));
  }
}

void check_leftovers(const Checkpoint& checkpoint, const Config& config, const Model& model, const ModelParts& parts) {
  const int layers = config.integer("num_hidden_layers", 1, INT_MAX);
  const bool experts_elsewhere = &parts.expert_checkpoint != &checkpoint;
  int drafts = 0;
  int beyond = 0;
  for (const std::string& tensor : checkpoint.unused()) {
    const Leftover kind = model.judge_leftover(tensor);
    if (kind == Leftover::kDraft) {
      ++drafts;
    } else if (layer_of(tensor) >= layers) {
      ++beyond;
    } else if (kind == Leftover::kUnknown && !(experts_elsewhere && parts.experts.owns_tensor(tensor))) {
      fail("{} holds tensor {}, which has no place in a {} with this config.json; use the config that came with it",
           checkpoint.location(), tensor, architecture_of(config));
    }
  }
  if (drafts > 0) log::info("Skipping {} draft (mtp) tensors: speculative decoding is not supported", drafts);
  if (beyond > 0) log::warning("Skipping {} tensors of layers beyond the {} that config.json counts", beyond, layers);
}

}  // namespace tandem
