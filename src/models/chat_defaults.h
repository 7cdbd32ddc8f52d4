#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "checkpoint/config.h"

namespace tandem {

// What a model's family knows about chatting with it.
struct ChatDefaults {
  // Markers that end a turn, beside the EOS that the configs name. Each counts if the tokenizer has it as one token.
  std::vector<std::string> end_of_turn;
  // In generation_config.json's keys: the checkpoint's own settings, or the family's if it recommends none.
  Config sampling;
};

// Of a folder or a GGUF file. A model of no known family has only its checkpoint's sampling.
ChatDefaults chat_defaults_of(const std::filesystem::path& model);

}  // namespace tandem
