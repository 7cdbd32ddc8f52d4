#pragma once

#include <array>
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

  [[nodiscard]] int seen() const { return static_cast<int>(indexes_[0].earlier.size()); }
  // 0 if there is no match.
  [[nodiscard]] int match_length() const { return length_; }
  // A match that runs into the end of the tokens repeats from there.
  [[nodiscard]] int32_t guess(std::span<const int32_t> tokens, int ahead) const {
    return tokens[next_ + ahead % (seen() - next_)];
  }

 private:
  // A hash table of the places where each run of `tokens` tokens ends.
  struct Index {
    int tokens;
    std::vector<int32_t> latest;   // by bucket
    std::vector<int32_t> earlier;  // by position, in the same bucket
  };

  // Only the latest few places are tried, and a common pair has many. So longer runs have their own index.
  std::array<Index, 2> indexes_{{{6}, {kLeastMatch}}};
  int next_ = 0;  // the position after the match
  int length_ = 0;
};

}  // namespace tandem
