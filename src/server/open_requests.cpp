#include "server/open_requests.h"

#include "net/failure.h"

namespace tandem::server {

OpenRequests::Ticket OpenRequests::open(Entry entry, size_t most_sequences, const std::function<void()>& submit) {
  const std::scoped_lock lock(mutex_);
  if (sequences_ + entry.sequences > most_sequences) {
    fail<Overloaded>(
        "The queue is full: {} sequences are open, {} more were sent, and the limit is {}. Try again later", sequences_,
        entry.sequences, most_sequences);
  }
  submit();
  sequences_ += entry.sequences;
  const auto place = entries_.insert(entries_.end(), std::move(entry));
  return {&*place, [this, place](Entry* closed) {
            const std::scoped_lock closing(mutex_);
            sequences_ -= closed->sequences;
            entries_.erase(place);
          }};
}

void OpenRequests::abort(std::optional<std::string_view> id) {
  const std::scoped_lock lock(mutex_);
  for (const Entry& entry : entries_) entry.abort(id);
}

bool OpenRequests::empty() const {
  const std::scoped_lock lock(mutex_);
  return entries_.empty();
}

}  // namespace tandem::server
