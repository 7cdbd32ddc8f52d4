#pragma once

#include <string>

#include "text/chat_format.h"

namespace tandem {

// DeepSeek-V3.2 has no Jinja template: its prompts are defined by an encoder published with the model.
class DeepseekV32Format : public ChatFormat {
 public:
  [[nodiscard]] std::string render(const nlohmann::ordered_json& request) const override;
};

}  // namespace tandem
