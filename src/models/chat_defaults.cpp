#include "models/chat_defaults.h"

#include <algorithm>
#include <array>
#include <functional>

#include "checkpoint/gguf/gguf.h"
#include "checkpoint/model_files.h"
#include "models/registry.h"

namespace tandem {
namespace {

const Family* family_where(const std::function<bool(const Family&)>& matches) {
  const std::span<const Family> families = all_families();
  const auto found = std::ranges::find_if(families, matches);
  return found == families.end() ? nullptr : &*found;
}

ChatDefaults defaults_of(const Family* family, const Config& generation) {
  if (family == nullptr) return {.sampling = generation};
  constexpr std::array kSamplingKeys{"temperature", "top_p", "top_k", "min_p"};
  const bool has_own = std::ranges::any_of(kSamplingKeys, [&](const char* key) { return generation.has(key); });
  const FamilyChat& chat = family->chat;
  return {{chat.end_of_turn.begin(), chat.end_of_turn.end()},
          has_own ? generation : generation.updated(Config::parse(chat.sampling, "the family's sampling"))};
}

}  // namespace

ChatDefaults chat_defaults_of(const std::filesystem::path& model) {
  if (is_gguf(model)) {
    const Gguf gguf(model);
    const std::string name = gguf.metadata().text("general.architecture");
    return defaults_of(family_where([&](const Family& each) { return each.gguf.architecture == name; }),
                       gguf.generation_config());
  }
  // model_type comes first, as some releases take an older family's architecture so that older programs load them.
  const Config config = load_model_config(model);
  const Family* family =
      family_where([&](const Family& each) { return each.model_type == config.text("model_type", ""); });
  if (family == nullptr && config.has("architectures"))
    family = family_where([&](const Family& each) { return each.is_named(architecture_of(config)); });
  return defaults_of(family, load_generation_config(model));
}

}  // namespace tandem
