#include "engine/drafts/lookup.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace tandem {
namespace {

constexpr int kMostCandidates = 64;
constexpr size_t kLeastBuckets = 4096;

}  // namespace

void Lookup::extend(std::span<const int32_t> tokens) {
  for (int position = seen(); position < std::ssize(tokens); ++position) {
    const bool goes_on = length_ > 0 && tokens[next_++] == tokens[position];
    length_ = goes_on ? length_ + 1 : 0;
    for (auto& [run, latest, earlier] : indexes_) {
      if (latest.empty()) latest.assign(std::bit_ceil(std::max(tokens.size(), kLeastBuckets)), -1);
      uint64_t hash = 0;
      for (int back = 0; back < run && back <= position; ++back)
        hash = (hash + tokens[position - back] + 1) * 0x9e3779b97f4a7c15;
      earlier.push_back(std::exchange(latest[hash >> 32 & (latest.size() - 1)], position));
    }
  }
  for (const Index& index : indexes_) {
    int end = index.earlier.back();
    for (int tried = 0; end >= 0 && tried < kMostCandidates && length_ < kLongMatch;
         ++tried, end = index.earlier[end]) {
      int length = 0;
      while (length < kLongMatch && length <= end && tokens[end - length] == tokens[seen() - 1 - length]) ++length;
      if (length < kLeastMatch || length <= length_) continue;
      length_ = length;
      next_ = end + 1;
    }
  }
}

}  // namespace tandem
