#pragma once

#include <memory>
#include <string>

#include "checkpoint/config.h"
#include "layers/vocabulary.h"

namespace tandem {

class Model {
 public:
  virtual ~Model() = default;

  // Returns the rows that the vocabulary turns into logits.
  [[nodiscard]] virtual Rows forward(const Pass& pass) const = 0;
  [[nodiscard]] virtual const Vocabulary& vocabulary() const = 0;
};

using ModelBuilder = std::unique_ptr<Model> (*)(const Config& config, ModelParts& parts);

// Throws if the config names an architecture that has no family.
ModelBuilder find_family(const Config& config);
std::string architecture_of(const Config& config);

std::unique_ptr<Model> build_deepseek_v3(const Config& config, ModelParts& parts);
std::unique_ptr<Model> build_deepseek_v32(const Config& config, ModelParts& parts);
std::unique_ptr<Model> build_deepseek_v4(const Config& config, ModelParts& parts);
std::unique_ptr<Model> build_glm4_moe(const Config& config, ModelParts& parts);
std::unique_ptr<Model> build_granite_moe(const Config& config, ModelParts& parts);
std::unique_ptr<Model> build_llama(const Config& config, ModelParts& parts);
std::unique_ptr<Model> build_minimax_m2(const Config& config, ModelParts& parts);
std::unique_ptr<Model> build_olmoe(const Config& config, ModelParts& parts);
std::unique_ptr<Model> build_qwen3_moe(const Config& config, ModelParts& parts);

}  // namespace tandem
