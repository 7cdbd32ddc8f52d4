#include "cli/suggestion.h"

#include <algorithm>
#include <cctype>
#include <string>
#include <vector>

namespace tandem {
namespace {

constexpr size_t kLongestWord = 80;

// Case, dashes and underscores make no difference.
std::string letters_of(std::string_view word) {
  std::string letters;
  for (const unsigned char c : word.substr(0, kLongestWord)) {
    if (std::isalnum(c) != 0) letters += static_cast<char>(std::tolower(c));
  }
  return letters;
}

// Letters that must be added, dropped, changed, or swapped with a neighbour.
size_t edits_between(std::string_view a, std::string_view b) {
  std::vector edits(a.size() + 1, std::vector<size_t>(b.size() + 1));
  for (size_t i = 0; i <= a.size(); ++i) {
    for (size_t j = 0; j <= b.size(); ++j) {
      edits[i][j] = std::max(i, j);
      if (i == 0 || j == 0) continue;
      edits[i][j] =
          std::min({edits[i - 1][j] + 1, edits[i][j - 1] + 1, edits[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
        edits[i][j] = std::min(edits[i][j], edits[i - 2][j - 2] + 1);
    }
  }
  return edits.back().back();
}

}  // namespace

std::optional<std::string_view> nearest_word(std::string_view typed, std::span<const std::string_view> known) {
  const std::string letters = letters_of(typed);
  std::optional<std::string_view> nearest;
  size_t fewest = letters.size() / 4 + 1;
  for (const std::string_view word : known) {
    if (const size_t edits = edits_between(letters, letters_of(word)); edits < fewest) {
      fewest = edits;
      nearest = word;
    }
  }
  return nearest;
}

}  // namespace tandem
