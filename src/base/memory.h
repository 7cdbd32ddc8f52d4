#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>

#include "base/portable.h"

namespace tandem {

// Owns host or GPU memory.
using Buffer = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// A Buffer that holds values of type T.
template <class T>
struct Array {
  Buffer memory;
  [[nodiscard]] T* get() const { return reinterpret_cast<T*>(memory.get()); }
};

// Zeroed and, unless small, in huge pages where the system grants them. RAM is taken when a page is first written.
Buffer allocate_host(size_t bytes, std::optional<int> numa_node = {});

// What this process can still take without swapping, within its container's limit.
size_t available_ram();
// This process's peak resident memory.
size_t peak_ram();

// Lays out parts of one allocation before it exists.
class Layout {
 public:
  static constexpr size_t kAlignment = 256;

  // Returns the part's offset.
  size_t add(size_t bytes) {
    const size_t offset = bytes_;
    bytes_ += round_up(bytes, kAlignment);
    return offset;
  }
  [[nodiscard]] size_t bytes() const { return bytes_; }

 private:
  size_t bytes_ = 0;
};

}  // namespace tandem
