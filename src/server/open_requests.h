#pragma once

#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>

namespace tandem::server {

inline constexpr size_t kDefaultQueuedSequences = 16384;

// The requests that the engine is working on or has queued. Safe from any thread.
class OpenRequests {
 public:
  // Ends the request's sequences that have this id, or with none all of them.
  using Abort = std::function<void(std::optional<std::string_view> id)>;
  struct Entry {
    size_t sequences;
    Abort abort;
  };
  // The request is open while this lives.
  using Ticket = std::unique_ptr<Entry, std::function<void(Entry*)>>;

  // Calls `submit`, so that no abort falls into the middle of it. Throws Overloaded first if the queue is full.
  Ticket open(Entry entry, size_t most_sequences, const std::function<void()>& submit);
  void abort(std::optional<std::string_view> id);
  [[nodiscard]] bool empty() const;

 private:
  mutable std::mutex mutex_;
  std::list<Entry> entries_;
  size_t sequences_ = 0;
};

}  // namespace tandem::server
