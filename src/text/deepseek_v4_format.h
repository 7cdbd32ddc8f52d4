#pragma once

#include <cstdint>
#include <string>

#include "text/chat_format.h"

namespace tandem {

// DeepSeek-V4 has no Jinja template: its prompts are defined by an encoder published with the model.
class DeepseekV4Format : public ChatFormat {
 public:
  // They differ in what each reasoning effort adds.
  enum class Release : uint8_t { kOriginal, k0731 };

  explicit DeepseekV4Format(Release release) : release_(release) {}

  [[nodiscard]] std::string render(const nlohmann::ordered_json& request) const override;

 private:
  Release release_;
};

}  // namespace tandem
