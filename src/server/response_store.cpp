#include "server/response_store.h"

#include <algorithm>

namespace tandem::server {

void ResponseStore::add(Entry entry) {
  const auto bytes_of = [](const Entry& each) {
    size_t bytes = each.response.size() + each.items.size();
    for (const auto& [id, item] : each.outputs) bytes += item.size();
    return bytes;
  };
  const std::scoped_lock lock(mutex_);
  bytes_ += bytes_of(entry);
  entries_.push_front(std::make_shared<Entry>(std::move(entry)));
  for (const auto& [id, item] : entries_.front()->outputs) outputs_.emplace(id, item);
  for (; bytes_ > kMaxBytes || entries_.size() > kMaxEntries; entries_.pop_back()) {
    bytes_ -= bytes_of(*entries_.back());
    for (const auto& [id, item] : entries_.back()->outputs) outputs_.erase(id);
  }
}

std::optional<std::string> ResponseStore::find_item(std::string_view id) const {
  const std::scoped_lock lock(mutex_);
  const auto found = outputs_.find(id);
  return found == outputs_.end() ? std::nullopt : std::optional<std::string>(found->second);
}

std::shared_ptr<const ResponseStore::Entry> ResponseStore::find(std::string_view id) const {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find_if(entries_, [&](const auto& entry) { return entry->id == id; });
  return found == entries_.end() ? nullptr : *found;
}

}  // namespace tandem::server
