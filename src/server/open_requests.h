#pragma once

#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string_view>

namespace tandem::server {

inline constexpr size_t kDefaultQueuedSequences = 16384;
// Counted as for kMaxRequestItems.
inline constexpr size_t kMaxOpenItems = size_t{1} << 27;

// The request is fine, but the server has too many. It gets a 503.
class Overloaded : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The requests that the engine is working on or has queued. Safe from any thread.
class OpenRequests {
 public:
  // Ends the request's sequences that have this id, or with none all of them.
  using Abort = std::function<void(std::optional<std::string_view> id)>;
  struct Entry {
    size_t sequences;
    size_t items;
    Abort abort;
  };
  // The request is open while this lives.
  using Ticket = std::unique_ptr<Entry, std::function<void(Entry*)>>;

  // Calls `submit`, so that no abort falls into the middle of it. Throws Overloaded first if a limit would be passed.
  Ticket open(Entry entry, size_t most_sequences, const std::function<void()>& submit);
  void abort(std::optional<std::string_view> id);
  [[nodiscard]] bool empty() const;

 private:
  mutable std::mutex mutex_;
  std::list<Entry> entries_;
  size_t sequences_ = 0;
  size_t items_ = 0;
};

}  // namespace tandem::server
