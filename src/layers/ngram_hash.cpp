#include "layers/ngram_hash.h"

#include <numeric>

namespace tandem {

void NgramHash::find_rows(std::span<const int32_t> earlier, int32_t token, int64_t* rows) const {
  const auto hashed = [&](int32_t id) -> uint64_t {
    return classes.empty() ? id : classes[id < std::ssize(classes) ? id : padding];
  };
  const size_t heads_each = sizes.size() / (multipliers.size() - 1);
  uint64_t hash = hashed(token) * multipliers[0];
  bool ended = false;
  for (size_t back = 1; back < multipliers.size(); ++back) {
    const int32_t id = ended || back > earlier.size() ? padding : earlier[earlier.size() - back];
    ended = padding_ends_text && id == padding;
    hash ^= hashed(id) * multipliers[back];
    for (size_t head = (back - 1) * heads_each; head < back * heads_each; ++head)
      rows[head] = static_cast<int64_t>(offsets[head] + hash % sizes[head]);
  }
}

std::vector<uint64_t> primes_from(uint64_t least, int count) {
  std::vector<uint64_t> primes;
  for (uint64_t number = least; std::ssize(primes) < count; ++number) {
    uint64_t divisor = 2;
    while (divisor * divisor <= number && number % divisor != 0) ++divisor;
    if (number > 1 && divisor * divisor > number) primes.push_back(number);
  }
  return primes;
}

std::vector<uint64_t> offsets_of(std::span<const uint64_t> sizes) {
  std::vector<uint64_t> offsets(sizes.size());
  std::exclusive_scan(sizes.begin(), sizes.end(), offsets.begin(), uint64_t{0});
  return offsets;
}

}  // namespace tandem
