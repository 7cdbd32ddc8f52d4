#include <array>
#include <string_view>

#include "models/model.h"

namespace tandem {
namespace {

struct Family {
  std::string_view architecture;
  ModelBuilder build;
};

constexpr std::array kFamilies{
    Family{"DeepseekV3ForCausalLM", build_deepseek_v3}, Family{"DeepseekV32ForCausalLM", build_deepseek_v32},
    Family{"DeepseekV4ForCausalLM", build_deepseek_v4}, Family{"Glm4MoeForCausalLM", build_glm4_moe},
    Family{"GraniteMoeForCausalLM", build_granite_moe}, Family{"LlamaForCausalLM", build_llama},
    Family{"MiniMaxM2ForCausalLM", build_minimax_m2},   Family{"OlmoeForCausalLM", build_olmoe},
    Family{"Qwen3MoeForCausalLM", build_qwen3_moe},
};

}  // namespace

std::string architecture_of(const Config& config) {
  const std::vector<std::string> names = config.texts("architectures");
  if (names.empty()) config.refuse("architectures", "is missing; use the config that came with the model");
  return names.front();
}

ModelBuilder find_family(const Config& config) {
  const std::string architecture = architecture_of(config);
  std::string known;
  for (const Family& family : kFamilies) {
    if (family.architecture == architecture) return family.build;
    known += (known.empty() ? "" : ", ") + std::string(family.architecture);
  }
  config.refuse("architectures", "names " + architecture + ", which is not supported; use one of " + known);
}

}  // namespace tandem
