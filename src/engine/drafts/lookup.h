#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace tandem {

// Finds the longest earlier occurrence of a sequence's latest tokens. What followed it there is likely to follow again.
class Lookup {
 public:
  static constexpr int kLeastMatch = 2;
  static constexpr int kLongMatch = 32;  // no longer one is looked for

  // `tokens` starts with those of the call before.
  void extend(std::span<const int32_t> tokens);

  [[nodiscard]] int seen() const { return static_cast<int>(earlier_.size()); }
  // 0 if there is no match.
  [[nodiscard]] int match_length() const { return length_; }
  // A match that runs into the end of the tokens repeats from there.
  [[nodiscard]] int32_t guess(std::span<const int32_t> tokens, int ahead) const {
    return tokens[next_ + ahead % (seen() - next_)];
  }

 private:
  // A hash table of pairs of tokens: the position of each bucket's latest, and for each position the one before.
  std::vector<int32_t> latest_;
  std::vector<int32_t> earlier_;
  int next_ = 0;  // the position after the match
  int length_ = 0;
};

}  // namespace tandem
