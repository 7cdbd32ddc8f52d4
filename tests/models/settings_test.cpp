// RoPE and quantisation settings are honoured or refused, and never read as the default.

#include <gtest/gtest.h>

#include <cmath>

#include "checkpoint/dummy.h"
#include "checkpoint/model_files.h"
#include "models/model_config.h"
#include "models/quantization.h"
#include "models/registry.h"
#include "models/rope_config.h"
#include "support/expect_error.h"

namespace tandem {
namespace {

// The sizes of a small model of any family, with the keys of `more`.
Config small_config(std::string_view more, std::string_view architecture = "LlamaForCausalLM") {
  const Config sizes = Config::parse(R"({
      "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 32,
      "max_position_embeddings": 1000, "rope_theta": 16, "rms_norm_eps": 1e-6, "head_dim": 128,
      "compress_ratios": [128], "num_hash_layers": 0, "n_routed_experts": 2, "num_experts_per_tok": 1, "o_groups": 1,
      "hc_sinkhorn_iters": 1, "hc_eps": 1e-6, "q_lora_rank": 128, "o_lora_rank": 128, "sliding_window": 128,
      "index_n_heads": 1, "index_topk": 1, "routed_scaling_factor": 1, "swiglu_limit": 0, "moe_intermediate_size": 128
  })",
                                     "config.json");
  return sizes.updated(Config::parse(fmt::format(R"({{"architectures": ["{}"], {}}})", architecture, more), ""));
}

void build_with_dummy_weights(const Config& config) {
  const auto checkpoint = make_dummy_checkpoint();
  ModelParts parts(*checkpoint, *checkpoint);
  build_model(config, parts);
}

// Of two rotated pairs, whose plain frequencies are 1 and 1 / sqrt(theta).
RopeFrequencies two_pairs(std::string_view settings, std::string_view overrides = "") {
  const Config config = with_overrides(small_config(settings), overrides);
  const Config section = rope_section(config);
  return read_frequencies(config, section, 4, section.number("rope_theta"));
}

struct Refusal {
  const char* settings;
  const char* named;
};

TEST(RopeSettings, ApplyWhereverTheyAreWritten) {
  for (
      const char* settings : {
          R"("rope_theta": 64, "rope_scaling": {"type": "linear", "factor": 2})",
          R"("rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 64})",
          R"("rope_scaling": {}, "rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 64})",
          R"("rope_parameters": {"rope_type": "default", "rope_theta": 64}, "rope_scaling": {"type": "linear", "factor": 2})",
          R"("rope_parameters": {"full_attention": {"rope_type": "linear", "factor": 2, "rope_theta": 64},
                                  "sliding_attention": {"rope_type": "default", "rope_theta": 4}})",
      }) {
    EXPECT_EQ(two_pairs(settings).of_pair, (std::vector{0.5F, 0.0625F})) << settings;
  }
}

TEST(RopeSettings, AttnFactorMultipliesYarnsMagnitudeAsInSglang) {
  EXPECT_FLOAT_EQ(two_pairs(R"("rope_scaling": {"rope_type": "yarn", "factor": 4, "attn_factor": 0.5})").magnitude,
                  0.5F * (1 + 0.1F * std::log(4.0F)));
}

TEST(RopeSettings, ThatAreNotUnderstoodAreRefused) {
  for (const auto& [settings, named] : {
           Refusal{R"("rope_scaling": {"type": "yarn", "factor": 2, "alpha": 9})", "rope_scaling.alpha"},
           Refusal{R"("rope_scaling": {"type": "yarn", "factor": 2, "extrapolation_factor": 0})", "extrapolation"},
           Refusal{R"("rope_scaling": {"type": "yarn", "rope_type": "default", "factor": 2})", "contradicts"},
           Refusal{R"("rope_scaling": {"type": "dynamic", "factor": 2})", "dynamic"},
           Refusal{R"("rope_scaling": {"factor": 2})", "rope_type"},
           Refusal{R"("rope_scaling": "yarn")", "rope_scaling"},
           Refusal{R"("rope_parameters": {"long_factor": [1, 2]})", "rope_parameters.long_factor"},
           Refusal{R"("rope_parameters": {"main": {}, "compress": {}})", "rope_parameters.full_attention"},
           Refusal{R"("rope_parameters": {"full_attention": {}, "factor": 2})", "rope_parameters.factor"},
           Refusal{R"("rope_parameters": {"full_attention": {"a\nb": 1}})", "full_attention.a\\nb"},
           Refusal{R"("rope_interleaved": true)", "rope_interleaved"},
           Refusal{R"("no_rope_layers": [1])", "no_rope_layers"},
           Refusal{R"("rotary_pct": 0.25)", "rotary_pct"},
           Refusal{R"("rotary_dim": 64, "partial_rotary_factor": 1)", "rotary_dim"},
           Refusal{R"("layer_types": ["sliding_attention"])", "layer_types"},
       }) {
    test::expect_error([config = small_config(settings)] { build_with_dummy_weights(config); }, {named, "config.json"});
  }
}

TEST(RopeSettings, OfDeepseekV4AreChecked) {
  const auto build = [](const char* settings) {
    build_with_dummy_weights(
        small_config(fmt::format(R"("compress_rope_theta": 64, {})", settings), "DeepseekV4ForCausalLM"));
  };
  build(R"("rope_parameters": {"main": {}, "compress": {"type": "yarn", "factor": 2, "attention_factor": 1}})");
  for (const auto& [settings, named] : {
           Refusal{R"("rope_parameters": {"main": {}})", "rope_parameters.compress"},
           Refusal{R"("rope_parameters": {"main": {}, "compress": {"rope_theta": 4}})", "compress_rope_theta"},
           Refusal{R"("rope_scaling": {"type": "yarn", "factor": 2, "attention_factor": 1.2})", "attention_factor"},
           Refusal{R"("rope_scaling": {"type": "yarn"})", "--json-model-override-args"},
           Refusal{R"("expert_dtype": "fp6")", "expert_dtype"},
       }) {
    test::expect_error([&, own = settings] { build(own); }, {named});
  }
}

TEST(Overrides, AreMergedIntoTheRopeSettings) {
  constexpr const char* kOwn = R"("rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 64})";
  EXPECT_EQ(two_pairs(kOwn, R"({"rope_scaling": {"factor": 4}})").of_pair, (std::vector{0.25F, 0.03125F}));
  EXPECT_EQ(two_pairs(kOwn, R"({"rope_theta": 4})").of_pair, (std::vector{0.5F, 0.25F}));
  EXPECT_EQ(two_pairs(kOwn, R"({"rope_scaling": null})").of_pair, (std::vector{1.0F, 0.125F}));
  EXPECT_EQ(
      two_pairs(R"("rope_scaling": {"type": "linear", "factor": 2})", R"({"rope_parameters": {"factor": 4}})").of_pair,
      (std::vector{0.25F, 0.0625F}));
  test::expect_error([&] { two_pairs(kOwn, R"({"rope_scaling": {"facter": 4}})"); },
                     {"--json-model-override-args.rope_scaling.facter"});
}

TEST(Overrides, ThatStretchRopeRaiseThePositions) {
  const auto positions = [](const char* overrides) {
    return read_max_positions(with_overrides(small_config(R"("rope_scaling": null)"), overrides));
  };
  EXPECT_EQ(positions(""), 1000);
  EXPECT_EQ(positions(R"({"max_position_embeddings": 10})"), 10);
  EXPECT_EQ(positions(R"({"rope_scaling": {"type": "yarn", "factor": 4}})"), 4000);
  EXPECT_EQ(
      positions(R"({"rope_scaling": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 800}})"),
      3200);
  EXPECT_EQ(positions(R"({"rope_scaling": {"type": "yarn", "factor": 4}, "max_position_embeddings": 1500})"), 1500);
  EXPECT_EQ(positions(R"({"rope_scaling": {"rope_type": "llama3", "factor": 4}})"), 1000);
}

TEST(QuantizationSettings, ThatAreNotUnderstoodAreRefused) {
  for (const auto& [section, named] : {
           Refusal{R"("quant_method": "fp8", "fmt": "e5m2")", "e5m2"},
           Refusal{R"("quant_method": "fp8", "scale_fmt": "ue4m3")", "ue4m3"},
           Refusal{R"("quant_method": "fp8", "hadamard": true)", "hadamard"},
           Refusal{R"("quant_method": "fp8", "moe_quant_algo": "W4A8_AWQ")", "W4A8_AWQ"},
           Refusal{R"("quant_algo": "NVFP4", "group_size": 32)", "group_size"},
           Refusal{R"("quant_algo": "NVFP4", "pre_quant_scale": true)", "pre_quant_scale"},
           Refusal{R"("quant_algo": "NVFP4", "scale_layout": "swizzled")", "scale_layout"},
           Refusal{R"("quant_algo": "MIXED_PRECISION", "quantized_layers": {"x": {"quant_algo": "MXFP8"}})", "MXFP8"},
           Refusal{R"("quant_method": "compressed-tensors", "format": "marlin-24")", "marlin-24"},
           Refusal{R"("quant_method": "compressed-tensors",
                      "config_groups": {"a": {"weights": {"num_bits": 4, "sub_block_structure": [1, 8]}}})",
                   "sub_block_structure"},
           Refusal{R"("quant_method": "compressed-tensors",
                      "config_groups": {"a": {"weights": {"num_bits": 4, "type": "float", "group_size": 64}}})",
                   "group_size"},
       }) {
    const Config config = small_config(fmt::format(R"("quantization_config": {{{}}})", section));
    test::expect_error([&] { build_with_dummy_weights(config); }, {named, "quantization_config"});
  }
  test::expect_error([] { build_with_dummy_weights(small_config(R"("quantization": {"bits": 4})")); },
                     {"quantization"});
}

TEST(QuantizationSettings, OfModeloptsOwnFileCountBesideThoseOfTheConfig) {
  const test::TempFolder folder;
  folder.write("config.json", R"({"quantization_config": {"quant_method": "fp8"}})");
  folder.write("hf_quant_config.json", R"({"quantization": {"quant_algo": "MIXED_PRECISION",
      "exclude_modules": ["*.attn.*"], "quantized_layers": {"layers.0.ffn.experts": {"quant_algo": "W4A16_NVFP4"},
      "layers.0.ffn.shared_experts.w1": {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}}}})");
  const Config config = load_model_config(folder.path());
  check_quantization_config(config);
  EXPECT_EQ(read_storage(config, {}).format, Format::kNvfp4);
  EXPECT_EQ(read_storage(config, "attn").format, Format::kFp8);
  EXPECT_EQ(read_storage(config, "shared_expert").format, Format::kFp8Rows);

  folder.write("hf_quant_config.json", R"({"quantization": {"quant_algo": "NVFP4_AWQ"}})");
  test::expect_error([&] { check_quantization_config(load_model_config(folder.path())); },
                     {"hf_quant_config", "NVFP4_AWQ"});
}

}  // namespace
}  // namespace tandem
