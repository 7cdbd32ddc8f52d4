#pragma once

#include <cstdint>
#include <string>

#include "chat/templates/deepseek_markup.h"

namespace tandem {

// DeepSeek-V4 has no Jinja template: its prompts are defined by an encoder published with the model.
class DeepseekV4Format : public deepseek::Format {
 public:
  // They differ in what each reasoning effort adds.
  enum class Release : uint8_t { kOriginal, k0731 };

  explicit DeepseekV4Format(Release release) : release_(release) {}

  [[nodiscard]] std::string write(Conversation conversation) const override;

 private:
  Release release_;
};

}  // namespace tandem
