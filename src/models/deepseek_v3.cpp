// DeepSeek-V3.2, and the models that are it without the indexer: V3, V3.1, R1, and Kimi-K2 to K2.7.

#include <nlohmann/json.hpp>

#include "base/log.h"
#include "checkpoint/gguf/gguf.h"
#include "models/config_checks.h"
#include "models/latent_decoder.h"

namespace tandem {
namespace {

std::unique_ptr<Model> build_deepseek_v32(const Config& config, ModelParts& parts) {
  require_flag(config, "indexer_rope_interleave", false);
  return build_with_latent_attention(config, parts, read_indexer(config, "F32"));
}

std::unique_ptr<Model> build_deepseek_v3(const Config& config, ModelParts& parts) {
  // Some releases of V3.2 take V3's name, so that older programs load them.
  return config.has("index_topk") ? build_deepseek_v32(config, parts) : build_with_latent_attention(config, parts, {});
}

void complete_v3_config(const Gguf& file, const Config& own, nlohmann::json& config) {
  complete_latent_config(file, own, config);
  // Earlier converters dropped these, and llama.cpp ran without them.
  const std::string tokenizer = file.metadata().text("tokenizer.ggml.pre", "");
  if (tokenizer == "deepseek-v3" && config["n_routed_experts"] == 256 && !config.contains("n_group"))
    config.update({{"n_group", 8}, {"topk_group", 4}});
  if (tokenizer == "kimi-k2" && config["rope_scaling"].contains("factor"))
    config["rope_scaling"].emplace("beta_fast", 1);
  if (!config.contains("index_topk") && file.metadata().text("general.name", "").find("V3.2") != std::string::npos) {
    log::warning(
        "This GGUF lacks DeepSeek-V3.2's indexer, so beyond 2,048 tokens it attends as V3 does. Giving it as "
        "--kt-weight-path, with the published checkpoint as --model, keeps the indexer");
  }
}

}  // namespace

Family deepseek_v3_family() {
  Family family = latent_family();
  family.architecture = "DeepseekV3ForCausalLM";
  family.model_type = "deepseek_v3";
  family.build = build_deepseek_v3;
  family.gguf.architecture = "deepseek2";
  // A file without a gating function is DeepSeek-V2, whose softmax routing is then refused.
  family.gguf.defaults = R"({"scoring_func": "softmax"})";
  family.gguf.complete_config = complete_v3_config;
  family.chat = {.end_of_turn = {"<|im_end|>"}};  // Kimi's
  return family;
}

// Kimi-K2 beside a vision tower. Its GGUFs hold only the text model, and are read as V3's.
Family kimi_k25_family() {
  Family family = deepseek_v3_family();
  family.architecture = "KimiK25ForConditionalGeneration";
  family.other_architecture = "Kimi_K25ForConditionalGeneration";
  family.model_type = "kimi_k25";
  family.gguf = {};
  family.skipped.vision_prefixes = {"vision_tower.", "mm_projector.", "model.vision_tower.", "model.mm_projector."};
  return family;
}

Family deepseek_v32_family() {
  Family family = deepseek_v3_family();
  family.architecture = "DeepseekV32ForCausalLM";
  family.model_type = "deepseek_v32";
  family.build = build_deepseek_v32;
  family.gguf.architecture = "deepseek32";
  family.chat = {};
  return family;
}

}  // namespace tandem
