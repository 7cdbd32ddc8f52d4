#pragma once

#include <sys/random.h>

#include <cstdint>

#include "base/error.h"

namespace tandem {

// Unlike std::random_device, this works when the process is out of file descriptors.
inline uint64_t random_bits() {
  uint64_t bits = 0;
  ensure(getrandom(&bits, sizeof bits, 0) == sizeof bits, "the system gives random bytes");
  return bits;
}

}  // namespace tandem
