#pragma once

// Pointers that the compiler cannot see through, for unrolled loops that are short of registers.

#include <array>
#include <cstddef>

#include "base/portable.h"

namespace tandem::cpu {

// Hides where a pointer came from. Otherwise g++ works out each offset from it ahead of the loop, on the stack.
template <class T>
TANDEM_INLINE const T* opaque(const T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// Also hides that it is the same as before, so that what it points to is loaded again rather than kept on the stack.
TANDEM_INLINE const std::byte* reread(const std::byte* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// Element `offset` of each token's encoded input.
template <class T, int Tokens>
TANDEM_INLINE std::array<const T*, Tokens> inputs_at(const std::byte* const* inputs, int offset) {
  std::array<const T*, Tokens> x;
#pragma GCC unroll 8
  for (int token = 0; token < Tokens; ++token) x[token] = opaque(reinterpret_cast<const T*>(inputs[token]) + offset);
  return x;
}

}  // namespace tandem::cpu
