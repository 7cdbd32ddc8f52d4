#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tandem {

class AddedTokenMatcher;

// Byte-level BPE. Copies share their tables, and every method is safe from any thread.
class Tokenizer {
 public:
  static constexpr size_t kMaxTextBytes = size_t{64} << 20;

  // From a folder or a GGUF file. Throws Error for a missing or damaged file, and for any feature that is not
  // implemented.
  static Tokenizer load(const std::filesystem::path& model);

  // With add_special_tokens, adds what the post-processor or add_bos_token asks for, usually BOS. Chat prompts bring
  // their own. Throws BadRequest for text that is not UTF-8 or is longer than kMaxTextBytes.
  [[nodiscard]] std::vector<int32_t> encode(std::string_view text, bool add_special_tokens) const;

  // As encode() without special tokens, but a marker becomes its token only where the text spells it before any
  // normalising, and with no byte that is set in `quoted`.
  [[nodiscard]] std::vector<int32_t> encode_quoted(std::string_view text, const std::vector<bool>& quoted,
                                                   const std::function<bool(int32_t)>& is_marker) const;

  // Always valid UTF-8: broken characters become U+FFFD.
  [[nodiscard]] std::string decode(std::span<const int32_t> tokens, bool skip_special_tokens) const;

  // May hold part of a character. Empty for an id outside the vocabulary, which models pad.
  [[nodiscard]] std::string_view bytes(int32_t token) const;
  [[nodiscard]] bool is_special(int32_t token) const;
  [[nodiscard]] const AddedTokenMatcher& added_tokens() const;

  // The highest id plus one.
  [[nodiscard]] int vocab_size() const;
  // From tokenizer_config.json.
  [[nodiscard]] std::optional<int32_t> eos_token_id() const;

 private:
  struct Parts;
  explicit Tokenizer(std::shared_ptr<const Parts> parts);
  std::shared_ptr<const Parts> parts_;
};

}  // namespace tandem
