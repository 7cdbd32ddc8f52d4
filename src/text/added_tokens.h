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
  void add(AddedToken token);

  // Reports the tokens and the text between them, in order.
  void split(std::string_view text, const std::function<void(std::string_view)>& on_text,
             const std::function<void(int32_t)>& on_token) const;

 private:
  [[nodiscard]] const AddedToken* longest_at_start(std::string_view text) const;

  // A trie whose root is node 0.
  std::unordered_map<uint64_t, size_t> children_;  // by node and byte
  std::unordered_map<size_t, AddedToken> token_at_node_;
  std::array<bool, 256> starts_a_token_{};
};

}  // namespace tandem
