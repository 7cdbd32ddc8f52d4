#pragma once

#include <immintrin.h>

#include <atomic>
#include <cstdint>
#include <thread>

#include "base/clock.h"

namespace tandem {

inline constexpr int kSpinsPerYield = 256;  // lets the server's other threads have a core

// Waits until `value` differs from `seen`, and returns it. It first spins, for longer than the GPU's part of a decode
// step takes, so that workers stay awake between layers. Then it sleeps until it is notified.
inline uint32_t await_change(const std::atomic<uint32_t>& value, uint32_t seen) {
  constexpr double kSpinSeconds = 0.005;
  const double deadline = monotonic_seconds() + kSpinSeconds;
  for (int spins = 1;; ++spins) {
    if (const uint32_t now = value; now != seen) return now;
    _mm_pause();
    if (spins % kSpinsPerYield != 0) continue;
    if (monotonic_seconds() < deadline) {
      std::this_thread::yield();
    } else {
      value.wait(seen);
    }
  }
}

}  // namespace tandem
