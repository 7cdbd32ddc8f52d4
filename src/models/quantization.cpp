#include "models/quantization.h"

#include <fmt/core.h>

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "base/strings.h"
#include "models/config_checks.h"

namespace tandem {
namespace {

constexpr int kNvfp4Group = 16;

// Keys that name modules, or describe activations, the KV cache or the exporter. None changes how a weight is read.
constexpr std::string_view kGeneralKeys =
    "quant_method ignore ignored_layers exclude_modules modules_to_not_convert modules_to_convert "
    "packed_modules_mapping activation_scheme kv_cache_scheme kv_cache_quant_algo kv_cache_quantized_layers "
    "kv_cache_schema_version kv_cache_deployment_supported producer version transformers_version quant_library ";
constexpr std::string_view kFp8Keys =
    "fmt scale_fmt weight_block_size weight_per_tensor act_per_tensor dequantize expert_dtype "
    "is_checkpoint_fp8_serialized ";
constexpr std::string_view kAlgorithmKeys = "quant_algo group_size has_zero_point pre_quant_scale ";
constexpr std::string_view kModeloptKeys = "moe_quant_algo quantized_layers config_groups quant_type ";
constexpr std::string_view kCompressedTensorsKeys =
    "config_groups format quantization_status global_compression_ratio sparsity_config transform_config ";

[[noreturn]] void refuse_method(const Config& section, std::string_view key, std::string_view name) {
  section.refuse(key, fmt::format("names {:.60}, which Tandem does not read; use a release in FP8, NVFP4, MXFP4, "
                                  "symmetric INT4 from compressed-tensors, BF16 or GGUF",
                                  name));
}

void require_one_of(const Config& section, std::string_view key, std::string_view values) {
  if (section.has(key) && !is_among(section.text(key), values)) refuse_method(section, key, section.text(key));
}

Storage block_fp8(const Config& section, std::string_view key) {
  const std::vector<int> block = section.integers(key);
  if (block == std::vector{kBlockColumns, kBlockColumns}) return {Format::kMxfp8};
  if (!block.empty() && block != std::vector{kFp8ScaleSpan, kFp8ScaleSpan}) {
    section.refuse(key, "must be [128, 128] or [32, 32]; use a release with such blocks, or with a scale for each row");
  }
  return {Format::kFp8};
}

// One of ModelOpt's algorithms, for a whole model or for one module.
Storage of_algorithm(const Config& section, std::string_view key = "quant_algo") {
  const std::string algorithm = section.text(key);
  if (!is_among(algorithm, "FP8 FP8_PER_CHANNEL_PER_TOKEN NVFP4 W4A16_NVFP4")) refuse_method(section, key, algorithm);
  require_flag(section, "has_zero_point", false);
  require_flag(section, "pre_quant_scale", false);
  if (algorithm.starts_with("FP8")) return {algorithm == "FP8" ? Format::kFp8 : Format::kFp8Rows};
  require_integer(section, "group_size", kNvfp4Group);
  return {Format::kNvfp4};
}

// The `weights` of one of compressed-tensors' groups.
Storage of_scheme(const Config& weights) {
  weights.require_known_keys(
      "num_bits type symmetric strategy group_size block_structure dynamic actorder scale_dtype zp_dtype observer "
      "observer_kwargs");
  require_one_of(weights, "strategy", "tensor channel group block tensor_group");
  const int bits = weights.integer("num_bits", 1, 64);
  const std::string type = weights.text("type", "int");
  if (!weights.flag("symmetric", true)) refuse_method(weights, "symmetric", "asymmetric weights");
  if (type == "int" && bits == 4) return {Format::kInt4, std::max(0, weights.integer("group_size", -1, kMaxWidth, 0))};
  if (type == "float" && bits == 4) {
    if (weights.integer("group_size", 1, kMaxWidth) == kNvfp4Group) return {Format::kNvfp4};
    require_integer(weights, "group_size", kBlockColumns);
    return {Format::kMxfp4};
  }
  if (type != "float" || bits != 8) refuse_method(weights, "num_bits", fmt::format("{}{}", type, bits));
  const std::string strategy = weights.text("strategy", "");
  if (strategy.ends_with("group")) refuse_method(weights, "strategy", "FP8 in groups (MXFP8)");
  return strategy == "channel" ? Storage{Format::kFp8Rows} : block_fp8(weights, "block_structure");
}

Storage of_compressed_tensors(const Config& section) {
  constexpr std::string_view kPackings =
      "dense fakequant naive-quantized float-quantized int-quantized pack-quantized nvfp4-pack-quantized "
      "mxfp4-pack-quantized mixed-precision";
  require_one_of(section, "format", kPackings);
  // Rotations would have to be applied to the activations too.
  if (!section.section("transform_config").keys().empty()) refuse_method(section, "transform_config", "transforms");
  require_one_of(section.section("sparsity_config"), "format", "dense");
  const Config groups = section.section("config_groups");
  Storage storage;
  for (const std::string& name : groups.keys()) {
    const Config group = groups.section(name);
    group.require_known_keys("targets weights input_activations output_activations format");
    require_one_of(group, "format", kPackings);
    if (group.has("weights")) storage = of_scheme(group.section("weights"));
  }
  return storage;
}

enum class Exporter : uint8_t { kModelopt, kFp8, kCompressedTensors };

Exporter exporter_of(const Config& section) {
  // ModelOpt leaves quant_algo null where it has quantised only the KV cache.
  if (std::ranges::count(section.keys(), "quant_algo") > 0 || section.has("moe_quant_algo")) return Exporter::kModelopt;
  const std::string method = section.text("quant_method");
  if (method == "fp8") return Exporter::kFp8;
  if (method != "compressed-tensors") refuse_method(section, "quant_method", method);
  return Exporter::kCompressedTensors;
}

// The sections that a config has, in the order in which they apply. compression_config is the older name.
std::vector<Config> quantization_sections(const Config& config) {
  std::vector<Config> sections;
  for (const char* key : {"compression_config", "quantization_config", "hf_quant_config"}) {
    Config section = config.section(key);
    if (section.has("quantization")) {
      section.require_known_keys("quantization producer quant_method");
      section = section.section("quantization");
    }
    if (!section.keys().empty()) sections.push_back(section);
  }
  return sections;
}

bool is_mixed_precision(const Config& section) { return section.text("quant_algo", "") == "MIXED_PRECISION"; }

bool is_excluded(const Config& section, std::string_view module) {
  for (const char* key : {"ignore", "exclude_modules"}) {
    for (const std::string& pattern : section.texts(key)) {
      const bool is_all_of_it = pattern.find("norm") == std::string::npos && pattern.find("bias") == std::string::npos;
      if (!module.empty() && is_all_of_it && pattern.find(module) != std::string::npos) return true;
    }
  }
  return false;
}

// Empty for modules that it leaves as they were: BF16, or FP8 in a checkpoint that was FP8 before.
std::optional<Storage> of_modelopt(const Config& section, std::string_view module) {
  const Config layers = section.section("quantized_layers");
  for (const std::string& name : layers.keys()) {
    if (name.find(module.empty() ? ".experts" : module) != std::string::npos) return of_algorithm(layers.section(name));
  }
  if (module.empty() && section.has("moe_quant_algo")) return of_algorithm(section, "moe_quant_algo");
  if (section.has("quant_algo") && !is_mixed_precision(section) && !is_excluded(section, module))
    return of_algorithm(section);
  if (section.text("quant_method", "") == "fp8") return block_fp8(section, "weight_block_size");
  return std::nullopt;
}

void check_fp8(const Config& section) {
  require_one_of(section, "fmt", "e4m3 float8_e4m3fn");
  require_one_of(section, "scale_fmt", "ue8m0 float");
  block_fp8(section, "weight_block_size");
}

void check_modelopt(const Config& section) {
  require_one_of(section, "quant_method", "modelopt modelopt_fp4 modelopt_fp8 modelopt_mixed fp8");
  if (section.has("quant_algo") && !is_mixed_precision(section)) of_algorithm(section);
  if (section.has("moe_quant_algo")) of_algorithm(section, "moe_quant_algo");
  const Config layers = section.section("quantized_layers");
  for (const std::string& name : layers.keys()) {
    const Config layer = layers.section(name);
    of_algorithm(layer);
    layer.require_known_keys(kAlgorithmKeys);
  }
  check_fp8(section);
}

}  // namespace

void check_quantization_config(const Config& config) {
  for (const Config& section : quantization_sections(config)) {
    std::string known(kGeneralKeys);
    switch (exporter_of(section)) {
      case Exporter::kModelopt:
        check_modelopt(section);
        known.append(kAlgorithmKeys).append(kModeloptKeys).append(kFp8Keys);
        break;
      case Exporter::kFp8:
        check_fp8(section);
        known.append(kFp8Keys);
        break;
      case Exporter::kCompressedTensors:
        of_compressed_tensors(section);
        known.append(kCompressedTensorsKeys);
        break;
    }
    require_one_of(section, "activation_scheme", "dynamic static");
    section.require_known_keys(known);
  }
  for (const std::string& key : config.keys()) {
    if (key.starts_with("quant") && key != "quantization_config" && config.has(key)) config.refuse_unknown(key);
  }
}

Storage read_storage(const Config& config, std::string_view module) {
  Storage storage;
  for (const Config& section : quantization_sections(config)) {
    const Exporter exporter = exporter_of(section);
    if (exporter == Exporter::kModelopt) {
      storage = of_modelopt(section, module).value_or(storage);
    } else if (!is_excluded(section, module)) {
      storage = exporter == Exporter::kFp8 ? block_fp8(section, "weight_block_size") : of_compressed_tensors(section);
    }
  }
  return storage;
}

}  // namespace tandem
