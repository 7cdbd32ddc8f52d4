#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

namespace tandem::server {

// The latest responses, in RAM, for previous_response_id. Safe from any thread.
class ResponseStore {
 public:
  static constexpr size_t kMaxBytes = size_t{256} << 20;
  static constexpr size_t kMaxEntries = 10'000;

  // Both texts are JSON.
  struct Entry {
    std::string id;
    std::string response;
    std::string items;  // the whole conversation, with that response's output
  };

  void add(Entry entry);
  // Null if it is not here, or no longer.
  [[nodiscard]] std::shared_ptr<const Entry> find(std::string_view id) const;

 private:
  mutable std::mutex mutex_;
  std::deque<std::shared_ptr<const Entry>> entries_;  // latest first
  size_t bytes_ = 0;
};

}  // namespace tandem::server
