#pragma once

#include <cstdint>
#include <vector>

namespace tandem {

// What numpy.random.default_rng(seed).integers(0, bound, count) gives, for a bound above 2^32. A model whose constants
// were drawn so does not store them.
std::vector<uint64_t> numpy_integers(uint32_t seed, uint64_t bound, int count);

}  // namespace tandem
