#include "engine/drafts/lookup.h"

#include <algorithm>
#include <bit>

namespace tandem {
namespace {

constexpr int kMostCandidates = 64;
constexpr size_t kLeastBuckets = 4096;

}  // namespace

void Lookup::extend(std::span<const int32_t> tokens) {
  if (latest_.empty()) latest_.assign(std::bit_ceil(std::max(tokens.size(), kLeastBuckets)), -1);
  for (int position = seen(); position < std::ssize(tokens); ++position) {
    const bool goes_on = length_ > 0 && tokens[next_++] == tokens[position];
    length_ = goes_on ? length_ + 1 : 0;
    const uint64_t pair = uint64_t{1} * tokens[std::max(position - 1, 0)] << 32 | static_cast<uint32_t>(tokens[position]);
    int32_t& latest = latest_[pair * 0x9e3779b97f4a7c15 >> 32 & (latest_.size() - 1)];
    earlier_.push_back(latest);
    latest = position;
  }
  int end = earlier_.back();
  for (int tried = 0; end >= 0 && tried < kMostCandidates && length_ < kLongMatch; ++tried, end = earlier_[end]) {
    int length = 0;
    while (length < kLongMatch && length <= end && tokens[end - length] == tokens[seen() - 1 - length]) ++length;
    if (length < kLeastMatch || length <= length_) continue;
    length_ = length;
    next_ = end + 1;
  }
}

}  // namespace tandem
