#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

namespace tandem::server {

// The latest responses, in RAM, for previous_response_id and item_reference. Safe from any thread.
class ResponseStore {
 public:
  static constexpr size_t kMaxBytes = size_t{256} << 20;
  static constexpr size_t kMaxEntries = 10'000;

  // The texts are JSON.
  struct Entry {
    std::string id;
    std::string response;
    std::string items;                                         // the whole conversation, with that response's output
    std::vector<std::pair<std::string, std::string>> outputs;  // each output item's id and text
  };

  void add(Entry entry);
  // Null if it is not here, or no longer.
  [[nodiscard]] std::shared_ptr<const Entry> find(std::string_view id) const;
  [[nodiscard]] std::optional<std::string> find_item(std::string_view id) const;

 private:
  mutable std::mutex mutex_;
  std::deque<std::shared_ptr<const Entry>> entries_;                // latest first
  std::unordered_map<std::string_view, std::string_view> outputs_;  // both point into the entries
  size_t bytes_ = 0;
};

}  // namespace tandem::server
