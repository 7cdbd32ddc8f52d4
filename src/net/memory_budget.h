#pragma once

#include <atomic>
#include <cstddef>

namespace tandem {

// The RAM that all open requests may hold together, from the first byte of a body to the last of its reply.
class MemoryBudget {
 public:
  static constexpr size_t kBytes = size_t{512} << 20;

  // One request's part. It is used by one thread at a time.
  class Lease {
   public:
    explicit Lease(MemoryBudget& budget) : budget_(budget) {}
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;
    ~Lease() { release(); }

    // Changes nothing and returns false if there is no room. Large requests leave a quarter to ordinary ones.
    [[nodiscard]] bool grow_to(size_t bytes) {
      constexpr size_t kOrdinaryBytes = size_t{8} << 20;
      if (bytes <= bytes_) return true;
      const size_t most = bytes <= kOrdinaryBytes ? kBytes : kBytes / 4 * 3;
      size_t used = budget_.used_;
      do {
        if (used + (bytes - bytes_) > most) return false;
      } while (!budget_.used_.compare_exchange_weak(used, used + (bytes - bytes_)));
      bytes_ = bytes;
      return true;
    }

    void release() {
      budget_.used_ -= bytes_;
      bytes_ = 0;
    }

   private:
    MemoryBudget& budget_;
    size_t bytes_ = 0;
  };

 private:
  std::atomic<size_t> used_{0};
};

inline constexpr const char* kBudgetIsSpent = "Open requests hold all of the 512 MiB that they may. Try again later";

}  // namespace tandem
