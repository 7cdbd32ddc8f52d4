#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <random>

#include "base/entropy.h"

namespace tandem::server {

// The seeds of requests that bring none. Safe from any thread.
class DefaultSeeds {
 public:
  DefaultSeeds() = default;
  // From --random-seed and --enable-deterministic-inference.
  DefaultSeeds(std::optional<uint64_t> first, bool deterministic)
      : generator_(first.value_or(random_bits())), deterministic_(deterministic) {}

  uint64_t next() {
    constexpr uint64_t kSglangsSeed = 42;
    const std::scoped_lock lock(mutex_);
    return deterministic_ ? kSglangsSeed : generator_();
  }

 private:
  std::mutex mutex_;
  std::mt19937_64 generator_{random_bits()};
  bool deterministic_ = false;
};

}  // namespace tandem::server
