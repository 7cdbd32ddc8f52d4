#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace tandem {

inline constexpr size_t kMaxChatMessages = 10'000;
inline constexpr int kMaxChatNesting = 64;
inline constexpr size_t kMaxChatObjectKeys = 4096;
inline constexpr size_t kMaxChatValues = 250'000;

struct Conversation;

// What a format shows by itself. history.h makes up for the rest.
struct FormatTraits {
  bool reads_tools = true;
  bool shows_calls = true;
  bool shows_parallel_calls = true;
  bool shows_text_beside_calls = true;
  bool shows_results = true;
  bool shows_results_without_calls = true;
  std::string fixed_text;  // holds every marker that the format can write
};

// Turns a conversation into a prompt's text. Servers call build_prompt() (prompt.h). Safe from any thread.
class ChatFormat {
 public:
  virtual ~ChatFormat() = default;

  // Takes the body of an OpenAI chat request, and reads only these keys. Null counts as absent.
  //   messages                 required; content is a string, null or a list of parts
  //   tools, response_format, reasoning_effort, chat_template_kwargs
  //   continue_final_message   false; true leaves the last assistant message open
  //   add_generation_prompt    true, unless the final message is continued
  // Throws BadRequest for a malformed conversation, or one that the format refuses.
  [[nodiscard]] std::string render(const nlohmann::ordered_json& request) const;
  // The same, for a request that has been read.
  [[nodiscard]] virtual std::string write(Conversation conversation) const = 0;

  // Goes between the parts of a message's content.
  [[nodiscard]] virtual std::string_view part_separator() const = 0;
  [[nodiscard]] virtual const FormatTraits& traits(bool with_tools) const = 0;
};

// `model` is a folder or a GGUF file. `choice` (--chat-template) is a Jinja file or the name of a built-in format, and
// overrules the model's own; docs/text.md gives the order of those. Null if there is none.
// Throws Error for a file that cannot be read or a template that cannot be used.
std::unique_ptr<ChatFormat> load_chat_format(const std::filesystem::path& model,
                                             const std::optional<std::filesystem::path>& choice = {});

}  // namespace tandem
