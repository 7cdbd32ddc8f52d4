#pragma once

#include <array>
#include <list>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "backend/views.h"
#include "kv_cache/prefix_plan.h"
#include "kv_cache/segment.h"

namespace tandem {

// Owns the pages, and remembers which tokens the full ones hold, as a tree with a page at each node. Pages that no
// sequence uses stay until their room is needed, and then move to RAM. It is plain bookkeeping: what has to be copied
// is appended to `moves`.
//
// A model that also keeps state in its slot can resume only at a node that has a snapshot of that. Up to half of the
// snapshots are *tips*: the latest that were taken at a branch or resumed from, and each sequence's newest. When room
// runs out the others are thinned, the old and the closely spaced first.
class PrefixCache {
  struct Node;

 public:
  // The pages of one sequence. The first ones are in the tree, and are never written again.
  class Lease {
   public:
    // Leases with different salts share nothing.
    explicit Lease(std::string salt) : salt_(std::move(salt)) {}

    [[nodiscard]] std::span<const int32_t> pages() const { return pages_; }
    [[nodiscard]] const std::string& salt() const { return salt_; }

   private:
    friend PrefixCache;
    std::string salt_;
    std::vector<int32_t> pages_;
    std::vector<Node*> nodes_;
    Node* newest_snapshot_ = nullptr;  // of those that are not at a branch
  };

  struct Whereabouts {
    StatePlace page;
    int snapshot;  // at the page's end, or -1
    bool is_tip;
  };

  PrefixCache(int pages, const PrefixPlan& plan);

  // What can be reused comes in multiples of this many tokens; 0 if nothing can.
  [[nodiscard]] int stride() const;
  // How many of these tokens need not be computed.
  int reusable(const Lease& lease, std::span<const int32_t> tokens);
  // How many would be, if there were a snapshot at every stride.
  int known(const Lease& lease, std::span<const int32_t> tokens);
  // Of the cached pages that start these tokens.
  std::vector<Whereabouts> locate(const std::string& salt, std::span<const int32_t> tokens);

  // Fills an empty lease with pages for `length` tokens, starting with `reused`, which is all reusable. Without
  // enough pages it changes nothing, and returns false.
  bool acquire(Lease& lease, std::span<const int32_t> reused, int length, int slot, std::vector<StateMove>& moves);
  // The same for a lease that only adds to the tree, and so needs no snapshot. It also fails unless all of `cached` is.
  bool hold(Lease& lease, std::span<const int32_t> cached, int length, std::vector<StateMove>& moves);
  bool grow(Lease& lease, int length, std::vector<StateMove>& moves);
  // Offers the full pages of what a sequence has computed. Where the tree has them already, the lease takes those.
  void publish(Lease& lease, std::span<const int32_t> computed);
  void release(Lease& lease);

  // Room for a snapshot, which must then be either kept or dropped.
  std::optional<int> reserve_snapshot();
  // The lease's tokens up to the snapshot have been published.
  void keep_snapshot(const SnapshotOrder& order, Lease& lease);
  void drop_snapshot(int snapshot) { free_snapshots_.push_back(snapshot); }

  // Forgets all that no sequence uses.
  void flush();

  // For a pool whose pages beyond `own_pages` cost speed while they are held; call it every few dozen steps. Pages that
  // have been idle for a while move to RAM, as far as that forgets nothing recent. And whatever that forgets, no more
  // stay than `usual_pages`, or than sequences have used at once of late.
  void trim(int own_pages, int usual_pages, std::vector<StateMove>& moves);
  // By page, whether it is not free.
  [[nodiscard]] std::vector<bool> held_pages() const;

  [[nodiscard]] int available_pages() const { return static_cast<int>(free_pages_.size() + idle_.size()); }
  [[nodiscard]] int idle_pages() const { return static_cast<int>(idle_.size()); }
  [[nodiscard]] int pages_in_ram() const { return static_cast<int>(in_ram_.size()); }
  // The free ones of each kind.
  [[nodiscard]] std::array<size_t, 3> free_pages_ram_pages_and_snapshots() const {
    return {free_pages_.size(), free_ram_pages_.size(), free_snapshots_.size()};
  }

 private:
  // The parent's id, or 0 and the salt for a first page; and the page's tokens.
  using Key = std::tuple<uint64_t, std::string, std::array<int32_t, kPageTokens>>;
  using Queue = std::list<Node*>;  // least recently used first

  struct Node {
    uint64_t id = 0;
    const Key* key = nullptr;
    const Node* parent = nullptr;
    int users = 0;
    int64_t last_used = 0;  // trims_ at the time
    int page = -1;
    int ram_page = -1;      // if it has no page
    Queue::iterator place;  // in idle_ or in_ram_, if it has no users
    int snapshot = -1;
    bool is_tip = false;
    Queue::iterator snapshot_place;  // in tips_ or other_snapshots_
    uint64_t snapshot_used = 0;      // snapshots_taken_ at the time
  };

  static Key key_after(const std::string& salt, std::span<Node* const> path, std::span<const int32_t> tokens);
  std::vector<Node*> find_pages(const std::string& salt, std::span<const int32_t> tokens);
  std::vector<Node*> find_path(const std::string& salt, std::span<const int32_t> tokens);
  bool take_path(Lease& lease, std::vector<Node*> path, int length, std::vector<StateMove>& moves);
  void use(Node& node);
  int take_page(std::vector<StateMove>& moves);
  void evict_oldest(std::vector<StateMove>& moves);
  void set_page(Node& node, int page);
  void renew_snapshot(Node& node, bool is_tip);
  [[nodiscard]] Node& cheapest_snapshot() const;
  void remove_snapshot(Node& node);
  void forget_oldest(Queue& queue);

  PrefixPlan plan_;
  std::map<Key, Node> nodes_;
  uint64_t last_id_ = 0;
  int pages_;
  std::set<int> free_pages_;  // the lowest go first, so that the memory in use stays as little as it can
  std::vector<int> free_ram_pages_;
  std::vector<int> free_snapshots_;
  // A node joins each of these two after its children, so prefixes shrink from their ends.
  Queue idle_;
  Queue in_ram_;
  Queue tips_;
  Queue other_snapshots_;
  uint64_t snapshots_taken_ = 0;
  int64_t trims_ = 0;
  std::array<int, 2> most_used_pages_{};  // in the current period of trims, and in the one before
};

}  // namespace tandem
