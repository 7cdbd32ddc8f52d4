#pragma once

#include <memory>
#include <span>
#include <string>

#include "models/family.h"

namespace tandem {

std::span<const Family> all_families();

std::string architecture_of(const Config& config);
// Throws if the config names an architecture that has no family.
const Family& find_family(const Config& config);

// Refuses RoPE and quantisation settings that nothing reads, and then has the config's family build the model.
std::unique_ptr<Model> build_model(const Config& config, ModelParts& parts);

}  // namespace tandem
