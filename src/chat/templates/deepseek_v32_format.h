#pragma once

#include <string>

#include "chat/templates/deepseek_markup.h"

namespace tandem {

// DeepSeek-V3.2 has no Jinja template: its prompts are defined by an encoder published with the model.
class DeepseekV32Format : public deepseek::Format {
 public:
  [[nodiscard]] std::string write(Conversation conversation) const override;
};

}  // namespace tandem
