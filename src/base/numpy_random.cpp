#include "base/numpy_random.h"

#include <array>
#include <bit>

namespace tandem {
namespace {

__extension__ using Wide = unsigned __int128;

// A hash whose multiplier changes with every use.
struct RollingHash {
  uint32_t multiplier;
  uint32_t growth;

  uint32_t operator()(uint32_t value) {
    value ^= multiplier;
    value *= multiplier *= growth;
    return value ^ value >> 16;
  }
};

// NumPy's SeedSequence, which spreads a seed over the generator's state and increment.
std::array<Wide, 2> spread_seed(uint32_t seed) {
  RollingHash into_pool{0x43b0d7e5, 0x931e8875};
  std::array<uint32_t, 4> pool{seed};
  for (uint32_t& word : pool) word = into_pool(word);
  for (const uint32_t& source : pool) {
    for (uint32_t& target : pool) {
      if (&source == &target) continue;
      target = 0xca01f9dd * target - 0x4973f715 * into_pool(source);
      target ^= target >> 16;
    }
  }
  RollingHash out_of_pool{0x8b51f9dd, 0x58f38ded};
  std::array<Wide, 2> spread{};
  for (Wide& value : spread) {
    for (int i = 0; i < 4; ++i) value |= Wide{out_of_pool(pool[i])} << 32 * (i ^ 2);  // its high half comes first
  }
  return spread;
}

}  // namespace

// The generator is PCG64, and its numbers are bounded by Lemire's method.
std::vector<uint64_t> numpy_integers(uint32_t seed, uint64_t bound, int count) {
  constexpr Wide kMultiplier = Wide{0x2360ed051fc65da4} << 64 | 0x4385df649fccf645;
  const auto [start, stream] = spread_seed(seed);
  const Wide increment = stream << 1 | 1;
  Wide state = (increment + start) * kMultiplier + increment;
  std::vector<uint64_t> values;
  while (std::ssize(values) < count) {
    state = state * kMultiplier + increment;
    const uint64_t bits = std::rotr(static_cast<uint64_t>(state >> 64 ^ state), static_cast<int>(state >> 122));
    const Wide scaled = Wide{bits} * bound;
    if (static_cast<uint64_t>(scaled) >= -bound % bound) values.push_back(static_cast<uint64_t>(scaled >> 64));
  }
  return values;
}

}  // namespace tandem
