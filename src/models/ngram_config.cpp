#include "models/ngram_config.h"

#include <nlohmann/json.hpp>

namespace tandem {

void complete_ngram_config(const Config& own, nlohmann::json& config) {
  for (const char* key : {"ple.layer_multipliers", "ple.head_vocab_sizes", "ple.head_offsets"})
    config[key] = own.large_integers(key);
}

NgramHash read_gguf_hash(const Config& config, int index, int ngram_tokens, int heads) {
  const auto own_part = [&](const char* key, std::ptrdiff_t count) {
    const std::vector<uint64_t> all = config.large_integers(key);
    if (std::ssize(all) < (index + 1) * count) config.refuse(key, "is too short; convert the model again");
    return std::vector(all.begin() + index * count, all.begin() + (index + 1) * count);
  };
  return {own_part("ple.layer_multipliers", ngram_tokens), own_part("ple.head_vocab_sizes", heads),
          own_part("ple.head_offsets", heads)};
}

}  // namespace tandem
