#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace tandem {

struct AddedToken {
  std::string content;
  int32_t id = 0;
  bool special = false;
  bool normalized = false;  // looked for after the text is normalised, not before
  bool lstrip = false;      // swallows the white space before it
  bool rstrip = false;
};

// Finds added tokens in text: the leftmost first, and of those the longest.
class AddedTokenMatcher {
 public:
  // Says whether a token counts where it is spelled. Without one, all do.
  using Filter = std::function<bool(const AddedToken& token, const char* place)>;

  void add(AddedToken token);

  // Reports the tokens and the text between them, in order.
  void split(std::string_view text, const std::function<void(std::string_view)>& on_text,
             const std::function<void(int32_t)>& on_token, const Filter& counts = {}) const;

  // Of text that is not empty. Null if there is none.
  [[nodiscard]] const AddedToken* longest_at_start(std::string_view text, const Filter& counts) const;
  // Whether the text is the start of a token, and not itself one.
  [[nodiscard]] bool is_unfinished(std::string_view text) const;
  [[nodiscard]] bool can_start(char byte) const { return starts_a_token_[static_cast<uint8_t>(byte)]; }

  [[nodiscard]] const std::vector<AddedToken>& tokens() const { return tokens_; }
  [[nodiscard]] size_t longest() const { return longest_; }  // in bytes

 private:
  std::vector<AddedToken> tokens_;
  size_t longest_ = 0;
  // A trie whose root is node 0.
  std::unordered_map<uint64_t, size_t> children_;     // by node and byte
  std::unordered_map<size_t, size_t> token_at_node_;  // an index into tokens_
  std::array<bool, 256> starts_a_token_{};
};

}  // namespace tandem
