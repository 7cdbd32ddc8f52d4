#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <future>
#include <vector>

namespace tandem {

// Calls work(index) for each index below `count`, on up to `threads` threads that mostly wait for the network.
inline void for_each_at_once(size_t count, size_t threads, const std::function<void(size_t)>& work) {
  std::atomic<size_t> next = 0;
  std::vector<std::future<void>> running(std::min(threads, count));
  for (auto& thread : running) {
    thread = std::async(std::launch::async, [&] {
      for (size_t index = next++; index < count; index = next++) work(index);
    });
  }
  for (auto& thread : running) thread.get();
}

}  // namespace tandem
