#include "models/model_config.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/gguf/gguf.h"
#include "checkpoint/model_files.h"
#include "models/registry.h"

namespace tandem {
namespace {

// The config keeps the overrides in a section of this name, so that a message about one of them names the flag.
constexpr const char* kOverridesSection = "--json-model-override-args";

}  // namespace

Config read_model_config(const std::filesystem::path& model) {
  return is_gguf(model) ? read_model_config(Gguf(model)) : load_model_config(model);
}

Config read_model_config(const Gguf& gguf) {
  const std::string name = gguf.metadata().text("general.architecture");
  std::string known;
  for (const Family& family : all_families()) {
    if (family.gguf.architecture.empty()) continue;
    if (family.gguf.architecture == name) {
      return config_of_gguf(gguf, family.gguf)
          .with("architectures", family.architecture)
          .with("model_type", family.model_type);
    }
    known.append(known.empty() ? "" : ", ").append(family.gguf.architecture);
  }
  gguf.metadata().refuse("general.architecture",
                         fmt::format("is {:.60}, which is not supported; use one of {}", name, known));
}

Config with_overrides(const Config& config, std::string_view overrides) {
  if (overrides.empty()) return config;
  nlohmann::json given = parse_json_object(overrides, kOverridesSection);
  // The config's own text_config has been merged into its top level.
  if (const nlohmann::json text = given.value("text_config", nlohmann::json()); text.is_object()) {
    given.erase("text_config");
    given.update(text);
  }
  nlohmann::json replacements = given;
  replacements.erase("rope_scaling");
  replacements.erase("rope_parameters");
  if (given.contains("quantization_config")) replacements["hf_quant_config"] = nullptr;
  replacements[kOverridesSection] = given;
  return config.updated(Config::of(std::move(replacements), kOverridesSection));
}

Config overrides_in(const Config& config) { return config.section(kOverridesSection); }

}  // namespace tandem
