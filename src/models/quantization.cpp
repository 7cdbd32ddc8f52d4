#include "models/quantization.h"

#include <fmt/core.h>

#include "models/config_checks.h"

namespace tandem {
namespace {

[[noreturn]] void refuse_method(const Config& section, std::string_view key, std::string_view name) {
  section.refuse(key, fmt::format("names {:.60}, which Tandem does not read; use a release in FP8, NVFP4, MXFP4, "
                                  "symmetric INT4 from compressed-tensors, BF16 or GGUF",
                                  name));
}

Storage block_fp8(const Config& section, std::string_view key) {
  const std::vector<int> block = section.integers(key);
  if (!block.empty() && block != std::vector{kFp8ScaleSpan, kFp8ScaleSpan}) {
    section.refuse(key, "must be [128, 128]; use a release with such blocks, or with a scale for each row");
  }
  return {Format::kFp8};
}

Storage of_modelopt(const Config& section) {
  const std::string algorithm = section.text("quant_algo");
  if (algorithm == "NVFP4") return {Format::kNvfp4};
  if (algorithm != "FP8") refuse_method(section, "quant_algo", algorithm);
  return {Format::kFp8};
}

Storage of_scheme(const Config& weights) {
  const int bits = weights.integer("num_bits", 1, 64);
  const std::string type = weights.text("type", "int");
  if (!weights.flag("symmetric", true)) refuse_method(weights, "symmetric", "asymmetric weights");
  if (type == "int" && bits == 4) return {Format::kInt4, std::max(0, weights.integer("group_size", -1, kMaxWidth, 0))};
  if (type == "float" && bits == 4)
    return {weights.integer("group_size", 1, kMaxWidth) == 16 ? Format::kNvfp4 : Format::kMxfp4};
  if (type != "float" || bits != 8) refuse_method(weights, "num_bits", fmt::format("{}{}", type, bits));
  return weights.text("strategy", "") == "channel" ? Storage{Format::kFp8Rows} : block_fp8(weights, "block_structure");
}

Storage of_compressed_tensors(const Config& section) {
  // Rotations would have to be applied to the activations too.
  if (!section.section("transform_config").keys().empty()) refuse_method(section, "transform_config", "transforms");
  const Config sparsity = section.section("sparsity_config");
  if (sparsity.text("format", "dense") != "dense") refuse_method(sparsity, "format", sparsity.text("format"));
  const Config groups = section.section("config_groups");
  Storage storage;
  for (const std::string& name : groups.keys()) {
    if (const Config group = groups.section(name); group.has("weights")) storage = of_scheme(group.section("weights"));
  }
  return storage;
}

}  // namespace

Storage read_storage(const Config& config, std::string_view module) {
  Config section = config.section("quantization_config");
  if (section.has("quantization")) section = section.section("quantization");  // as in hf_quant_config.json
  if (section.keys().empty()) return {};
  Storage storage;
  if (section.has("quant_algo")) {
    storage = of_modelopt(section);
  } else if (const std::string method = section.text("quant_method"); method == "fp8") {
    storage = block_fp8(section, "weight_block_size");
  } else if (method == "compressed-tensors") {
    storage = of_compressed_tensors(section);
  } else {
    refuse_method(section, "quant_method", method);
  }
  for (const char* key : {"ignore", "exclude_modules"}) {
    for (const std::string& pattern : section.texts(key)) {
      const bool is_all_of_it = pattern.find("norm") == std::string::npos && pattern.find("bias") == std::string::npos;
      if (!module.empty() && is_all_of_it && pattern.find(module) != std::string::npos) return {};
    }
  }
  return storage;
}

}  // namespace tandem
