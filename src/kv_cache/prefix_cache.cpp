#include "kv_cache/prefix_cache.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ranges>
#include <utility>

namespace tandem {
namespace {

// A stack, so that the memory in use stays as little as it can.
std::vector<int> all_free(int count) {
  std::vector<int> free(count);
  std::iota(free.rbegin(), free.rend(), 0);
  return free;
}

int pop(std::vector<int>& free) {
  const int index = free.back();
  free.pop_back();
  return index;
}

}  // namespace

PrefixCache::PrefixCache(int pages, const PrefixPlan& plan)
    : plan_(plan), pages_(pages), free_ram_pages_(all_free(plan.ram_pages)), free_snapshots_(all_free(plan.snapshots)) {
  for (int page = 0; page < pages; ++page) free_pages_.insert(free_pages_.end(), page);
}

int PrefixCache::stride() const {
  if (!plan_.enabled) return 0;
  return plan_.snapshots > 0 ? kSnapshotTokens : kPageTokens;
}

PrefixCache::Key PrefixCache::key_after(const std::string& salt, std::span<Node* const> path,
                                        std::span<const int32_t> tokens) {
  Key key = path.empty() ? Key{0, salt, {}} : Key{path.back()->id, {}, {}};
  std::ranges::copy(tokens.subspan(path.size() * kPageTokens, kPageTokens), std::get<2>(key).begin());
  return key;
}

std::vector<PrefixCache::Node*> PrefixCache::find_pages(const std::string& salt, std::span<const int32_t> tokens) {
  std::vector<Node*> path;
  while (path.size() < tokens.size() / kPageTokens) {
    const auto found = nodes_.find(key_after(salt, path, tokens));
    if (found == nodes_.end()) break;
    path.push_back(&found->second);
  }
  return path;
}

// The cached pages that start `tokens`. A model that needs a snapshot to resume stops at the last page that has one.
std::vector<PrefixCache::Node*> PrefixCache::find_path(const std::string& salt, std::span<const int32_t> tokens) {
  std::vector<Node*> path = find_pages(salt, tokens);
  while (plan_.snapshots > 0 && !path.empty() && path.back()->snapshot < 0) path.pop_back();
  return path;
}

int PrefixCache::reusable(const Lease& lease, std::span<const int32_t> tokens) {
  return static_cast<int>(find_path(lease.salt_, tokens).size()) * kPageTokens;
}

int PrefixCache::known(const Lease& lease, std::span<const int32_t> tokens) {
  const int in_pages = static_cast<int>(find_pages(lease.salt_, tokens).size()) * kPageTokens;
  return in_pages > 0 ? in_pages - in_pages % stride() : 0;
}

std::vector<PrefixCache::Whereabouts> PrefixCache::locate(const std::string& salt, std::span<const int32_t> tokens) {
  std::vector<Whereabouts> pages;
  for (const Node* node : find_pages(salt, tokens)) {
    const StatePlace place =
        node->page >= 0 ? StatePlace{StatePlace::kPage, node->page} : StatePlace{StatePlace::kRamPage, node->ram_page};
    pages.push_back({place, node->snapshot, node->is_tip});
  }
  return pages;
}

// Leaves room for the lease to grow to `length`.
bool PrefixCache::take_path(Lease& lease, std::vector<Node*> path, int length, std::vector<StateMove>& moves) {
  const auto in_use = std::ranges::count_if(path, [](const Node* node) { return node->users > 0; });
  if (ceil_div(length, kPageTokens) - in_use > available_pages()) return false;

  for (Node* node : path) use(*node);  // all of them first, so that none is evicted for another
  for (Node* node : path) {
    if (node->page < 0) {
      const int page = take_page(moves);
      moves.push_back({StateMove::kPageFromRam, node->ram_page, page});
      set_page(*node, page);
    }
    if (node->snapshot >= 0 && !node->is_tip) renew_snapshot(*node, /*is_tip=*/false);
    lease.pages_.push_back(node->page);
  }
  lease.nodes_ = std::move(path);
  return true;
}

bool PrefixCache::acquire(Lease& lease, std::span<const int32_t> reused, int length, int slot,
                          std::vector<StateMove>& moves) {
  if (!take_path(lease, find_path(lease.salt_, reused), length, moves)) return false;
  if (!lease.nodes_.empty() && plan_.snapshots > 0) {
    renew_snapshot(*lease.nodes_.back(), /*is_tip=*/true);
    moves.push_back({StateMove::kSnapshotToSlot, lease.nodes_.back()->snapshot, slot});
  }
  return grow(lease, length, moves);
}

bool PrefixCache::hold(Lease& lease, std::span<const int32_t> cached, int length, std::vector<StateMove>& moves) {
  std::vector<Node*> path = find_pages(lease.salt_, cached);
  if (path.size() * kPageTokens < cached.size()) return false;
  return take_path(lease, std::move(path), length, moves) && grow(lease, length, moves);
}

bool PrefixCache::grow(Lease& lease, int length, std::vector<StateMove>& moves) {
  const int pages = ceil_div(length, kPageTokens);
  if (pages - std::ssize(lease.pages_) > available_pages()) return false;
  while (std::ssize(lease.pages_) < pages) lease.pages_.push_back(take_page(moves));
  return true;
}

void PrefixCache::publish(Lease& lease, std::span<const int32_t> computed) {
  while (plan_.enabled && lease.nodes_.size() < computed.size() / kPageTokens) {
    const auto [entry, is_new] = nodes_.try_emplace(key_after(lease.salt_, lease.nodes_, computed));
    Node& node = entry->second;
    if (is_new) {
      const Node* parent = lease.nodes_.empty() ? nullptr : lease.nodes_.back();
      node = {.id = ++last_id_, .key = &entry->first, .parent = parent, .users = 1};
    } else {
      use(node);
    }
    int32_t& own = lease.pages_[lease.nodes_.size()];
    if (node.page < 0) {
      set_page(node, own);
    } else {
      free_pages_.insert(std::exchange(own, node.page));
    }
    lease.nodes_.push_back(&node);
  }
}

void PrefixCache::release(Lease& lease) {
  most_used_pages_[0] = std::max(most_used_pages_[0], pages_ - available_pages());
  free_pages_.insert(lease.pages_.rbegin(), lease.pages_.rend() - std::ssize(lease.nodes_));
  std::for_each(lease.nodes_.rbegin(), lease.nodes_.rend(), [&](Node* node) {
    node->last_used = trims_;
    if (--node->users == 0) node->place = idle_.insert(idle_.end(), node);
  });
  lease = Lease(std::move(lease.salt_));
}

std::optional<int> PrefixCache::reserve_snapshot() {
  if (free_snapshots_.empty() && !other_snapshots_.empty()) remove_snapshot(cheapest_snapshot());
  if (free_snapshots_.empty() && !tips_.empty()) remove_snapshot(*tips_.front());
  if (free_snapshots_.empty()) return std::nullopt;
  return pop(free_snapshots_);
}

void PrefixCache::keep_snapshot(const SnapshotOrder& order, Lease& lease) {
  Node& node = *lease.nodes_.at(order.tokens / kPageTokens - 1);
  remove_snapshot(node);
  ++snapshots_taken_;
  Node* overtaken = order.at_branch ? nullptr : std::exchange(lease.newest_snapshot_, &node);
  if (overtaken != nullptr && overtaken->is_tip) renew_snapshot(*overtaken, /*is_tip=*/false);
  node.snapshot = order.snapshot;
  node.snapshot_place = other_snapshots_.insert(other_snapshots_.end(), &node);
  renew_snapshot(node, /*is_tip=*/true);
}

void PrefixCache::renew_snapshot(Node& node, bool is_tip) {
  Queue& queue = is_tip ? tips_ : other_snapshots_;
  queue.splice(queue.end(), node.is_tip ? tips_ : other_snapshots_, node.snapshot_place);
  node.is_tip = is_tip;
  node.snapshot_used = snapshots_taken_;
  if (std::ssize(tips_) > ceil_div(plan_.snapshots, 2)) renew_snapshot(*tips_.front(), /*is_tip=*/false);
}

// Without a snapshot, a request resumes from the one before it. So its worth is the pages between the two, over its
// age.
PrefixCache::Node& PrefixCache::cheapest_snapshot() const {
  constexpr int kCandidates = 128;
  constexpr int kMostPages = 128;  // these two bound the search
  Node* cheapest = other_snapshots_.front();
  double least = INFINITY;
  for (Node* node : other_snapshots_ | std::views::take(kCandidates)) {
    int pages = 1;
    for (const Node* before = node->parent; before != nullptr && before->snapshot < 0 && pages < kMostPages;
         before = before->parent)
      ++pages;
    const double worth = pages / static_cast<double>(snapshots_taken_ - node->snapshot_used + 1);
    if (worth >= least) continue;
    least = worth;
    cheapest = node;
  }
  return *cheapest;
}

void PrefixCache::flush() {
  while (!in_ram_.empty()) forget_oldest(in_ram_);
  while (!idle_.empty()) forget_oldest(idle_);
}

void PrefixCache::trim(int own_pages, int usual_pages, std::vector<StateMove>& moves) {
  constexpr int kTrimsToRest = 4;
  constexpr int kTrimsToGoStale = 1024;
  if (++trims_ % kTrimsToGoStale == 0) most_used_pages_ = {0, most_used_pages_[0]};
  const int most_held = std::max({usual_pages, most_used_pages_[0], most_used_pages_[1]});
  const auto is_older = [&](const Queue& queue, int trims) {
    return !queue.empty() && queue.front()->last_used + trims < trims_;
  };
  const auto is_borrowed = [&](const Node* node) { return node->page >= own_pages; };
  for (auto borrowed = std::ranges::count_if(idle_, is_borrowed); !idle_.empty(); evict_oldest(moves)) {
    const int held = pages_ - static_cast<int>(free_pages_.size());
    const bool costs_nothing = !free_ram_pages_.empty() || is_older(in_ram_.empty() ? idle_ : in_ram_, kTrimsToGoStale);
    if (held <= most_held && !(borrowed > 0 && costs_nothing && is_older(idle_, kTrimsToRest))) return;
    borrowed -= is_borrowed(idle_.front()) ? 1 : 0;
  }
}

std::vector<bool> PrefixCache::held_pages() const {
  std::vector held(pages_, true);
  for (const int page : free_pages_) held[page] = false;
  return held;
}

void PrefixCache::use(Node& node) {
  if (node.users++ == 0) (node.page >= 0 ? idle_ : in_ram_).erase(node.place);
}

int PrefixCache::take_page(std::vector<StateMove>& moves) {
  if (free_pages_.empty()) evict_oldest(moves);
  return free_pages_.extract(free_pages_.begin()).value();
}

void PrefixCache::evict_oldest(std::vector<StateMove>& moves) {
  if (free_ram_pages_.empty() && !in_ram_.empty()) forget_oldest(in_ram_);
  if (free_ram_pages_.empty()) return forget_oldest(idle_);
  Node& oldest = *idle_.front();
  in_ram_.splice(in_ram_.end(), idle_, oldest.place);
  oldest.ram_page = pop(free_ram_pages_);
  moves.push_back({StateMove::kPageToRam, oldest.page, oldest.ram_page});
  free_pages_.insert(std::exchange(oldest.page, -1));
}

void PrefixCache::set_page(Node& node, int page) {
  node.page = page;
  if (node.ram_page >= 0) free_ram_pages_.push_back(std::exchange(node.ram_page, -1));
}

void PrefixCache::remove_snapshot(Node& node) {
  if (node.snapshot < 0) return;
  (std::exchange(node.is_tip, false) ? tips_ : other_snapshots_).erase(node.snapshot_place);
  free_snapshots_.push_back(std::exchange(node.snapshot, -1));
}

void PrefixCache::forget_oldest(Queue& queue) {
  Node& node = *queue.front();
  queue.pop_front();
  remove_snapshot(node);
  if (node.page >= 0) free_pages_.insert(node.page);
  if (node.ram_page >= 0) free_ram_pages_.push_back(node.ram_page);
  nodes_.erase(nodes_.find(*node.key));
}

}  // namespace tandem
