// GLM-5 to 5.3: DeepSeek-V3.2 with other sizes. From 5.2 on, three layers in four have no indexer, and attend to the
// tokens that the latest indexer picked.

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "models/config_checks.h"
#include "models/latent_decoder.h"

namespace tandem {
namespace {

// "full" or "shared" for each layer. A config may list them, spell them as letters, or give their rhythm.
std::vector<std::string> read_indexer_types(const Config& config, int layers) {
  if (config.has("indexer_types")) return config.texts("indexer_types");
  std::vector<std::string> types = config.texts("index_topk_pattern");
  if (types.size() == 1 && types[0] != "full") {
    const std::string letters = std::exchange(types, {})[0];
    for (const char letter : letters) types.emplace_back(letter == 'F' ? "full" : letter == 'S' ? "shared" : "");
  }
  if (!types.empty()) return types;
  const int period = std::max(config.integer("index_topk_freq", 0, kMaxLayers, 1), 1);
  const int offset = config.integer("index_skip_topk_offset", 0, kMaxLayers, 2);
  for (int layer = 0; layer < layers; ++layer)
    types.emplace_back(std::max(layer - offset + 1, 0) % period == 0 ? "full" : "shared");
  return types;
}

std::vector<bool> read_reuses_selection(const Config& config, int layers) {
  const std::vector<std::string> types = read_indexer_types(config, layers);
  const auto is_known = [](const std::string& type) { return type == "full" || type == "shared"; };
  if (std::ssize(types) < layers || types[0] != "full" || !std::ranges::all_of(types, is_known)) {
    config.refuse("indexer_types",
                  "must say full or shared for every layer, and full for the first; use the model's own config");
  }
  std::vector<bool> reuses(layers);
  for (int layer = 0; layer < layers; ++layer) reuses[layer] = types[layer] == "shared";
  return reuses;
}

std::unique_ptr<Model> build_glm_moe_dsa(const Config& config, ModelParts& parts) {
  MlaSpec attention = read_indexer(config, "BF16");
  attention.index_adjacent_pairs = config.flag("indexer_rope_interleave", true);
  const int layers = config.integer("num_hidden_layers", 1, kMaxLayers);
  return build_with_latent_attention(config, parts, attention, read_reuses_selection(config, layers));
}

void complete_glm_dsa_config(const Gguf& file, const Config& own, nlohmann::json& config) {
  complete_latent_config(file, own, config);
  for (const bool full : own.flags("attention.indexer.types"))
    config["indexer_types"].push_back(full ? "full" : "shared");
  // Earlier converters dropped that key. llama.cpp then tells GLM-5.2 by its context length.
  if (own.number("context_length") >= 1 << 20) config.update({{"index_topk_freq", 4}, {"index_skip_topk_offset", 3}});
}

}  // namespace

Family glm_moe_dsa_family() {
  Family family = latent_family();
  family.architecture = "GlmMoeDsaForCausalLM";
  family.model_type = "glm_moe_dsa";
  family.build = build_glm_moe_dsa;
  family.gguf.architecture = "glm-dsa";
  family.gguf.complete_config = complete_glm_dsa_config;
  // A turn has no closing token. It ends where the next one opens.
  family.chat = {.end_of_turn = {"<|endoftext|>", "<|user|>", "<|observation|>"}};
  return family;
}

}  // namespace tandem
