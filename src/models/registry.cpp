#include "models/registry.h"

#include <vector>

#include "base/error.h"
#include "models/quantization.h"
#include "models/rope_config.h"

// A line for each family, whose file defines `Family NAME_family()`.
#define TANDEM_FAMILIES(FAMILY) \
  FAMILY(deepseek_v3)           \
  FAMILY(deepseek_v32)          \
  FAMILY(deepseek_v4)           \
  FAMILY(deepseek_v41)          \
  FAMILY(glm4_moe)              \
  FAMILY(glm5_next)             \
  FAMILY(glm_moe_dsa)           \
  FAMILY(granite_moe)           \
  FAMILY(kimi_k25)              \
  FAMILY(llama)                 \
  FAMILY(minimax_m2)            \
  FAMILY(olmoe)                 \
  FAMILY(qwen3)                 \
  FAMILY(qwen3_5)               \
  FAMILY(qwen3_5_moe)           \
  FAMILY(qwen3_moe)             \
  FAMILY(qwen3_next)            \
  FAMILY(qwen4_exp)

namespace tandem {

#define TANDEM_DECLARE_FAMILY(name) Family name##_family();
TANDEM_FAMILIES(TANDEM_DECLARE_FAMILY)

std::span<const Family> all_families() {
#define TANDEM_LIST_FAMILY(name) name##_family(),
  static const std::vector<Family> kFamilies{TANDEM_FAMILIES(TANDEM_LIST_FAMILY)};
  return kFamilies;
}

std::string architecture_of(const Config& config) {
  const std::vector<std::string> names = config.texts("architectures");
  if (names.empty()) config.refuse("architectures", "is missing; use the config that came with the model");
  return names.front();
}

const Family& find_family(const Config& config) {
  const std::string architecture = architecture_of(config);
  std::string known;
  for (const Family& family : all_families()) {
    if (family.is_named(architecture)) return family;
    known.append(known.empty() ? "" : ", ").append(family.architecture);
  }
  config.refuse("architectures",
                fmt::format("names {:.60}, which is not supported; use one of {}", architecture, known));
}

std::unique_ptr<Model> build_model(const Config& config, ModelParts& parts) {
  const Family& family = find_family(config);
  check_rope_keys(config, family.rope_keys);
  check_quantization_config(config);
  return family.build(config, parts);
}

}  // namespace tandem
