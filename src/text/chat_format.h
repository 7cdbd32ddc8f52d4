#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

namespace tandem {

inline constexpr size_t kMaxChatMessages = 10'000;
inline constexpr int kMaxChatNesting = 64;
inline constexpr size_t kMaxChatObjectKeys = 4096;
inline constexpr size_t kMaxChatValues = 250'000;

// Turns a conversation into a prompt, to be encoded without add_special_tokens. Safe from any thread.
class ChatFormat {
 public:
  virtual ~ChatFormat() = default;

  // Takes the body of an OpenAI chat request, and reads only these keys. Null counts as absent.
  //   messages                 required; content is a string, null or a list of text parts
  //   tools, response_format, reasoning_effort, chat_template_kwargs
  //   continue_final_message   false; true leaves the last assistant message open
  //   add_generation_prompt    true, unless the final message is continued
  // Throws BadRequest for a malformed conversation, or one that the format refuses.
  [[nodiscard]] virtual std::string render(const nlohmann::ordered_json& request) const = 0;
};

// `model` is a folder or a GGUF file. The first of: template_file (--chat-template), DeepSeek-V4's own format for a
// folder of that model, chat_template.jinja, the template in tokenizer_config.json or the GGUF, and the own format of
// DeepSeek-V3.2 or V4. Null if there is none.
// Throws Error for a file that cannot be read or a template that does not parse.
std::unique_ptr<ChatFormat> load_chat_format(const std::filesystem::path& model,
                                             const std::optional<std::filesystem::path>& template_file = {});

}  // namespace tandem
