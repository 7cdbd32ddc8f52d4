#include "engine/archive/state_port.h"

#include "base/error.h"

namespace tandem {

// The device counts, as the order of recurrent state is each back end's own.
StatePort::StatePort(Instance& instance, Scheduler& scheduler)
    : instance_(instance), scheduler_(scheduler), identity_(instance.model().identity()) {
  for (Rank& rank : instance.ranks()) {
    const KvCache& state = rank.parts().state;
    page_bytes_ += state.page_bytes();
    snapshot_bytes_ += state.snapshot_bytes();
    identity_ += fmt::format("rank {} {} {} {}\n", rank.gpu() != nullptr ? "cuda" : "cpu",
                             state.uses_fp8() ? "fp8" : "bf16", state.page_bytes(), state.snapshot_bytes());
  }
}

bool StatePort::copy_out(Kind kind, const std::string& salt, std::span<const int32_t> tokens, std::span<std::byte> to) {
  const std::vector<PrefixCache::Whereabouts> pages = cache().locate(salt, tokens);
  if (pages.size() * kPageTokens < tokens.size()) return false;
  const PrefixCache::Whereabouts& last = pages.back();
  if (kind == Kind::kSnapshot && last.snapshot < 0) return false;
  copy(kind == Kind::kPage ? last.page : StatePlace{StatePlace::kSnapshot, last.snapshot}, Direction::kOut, to);
  return true;
}

bool StatePort::copy_in(Kind kind, const std::string& salt, std::span<const int32_t> tokens,
                        std::span<std::byte> from) {
  PrefixCache::Lease lease(salt);
  const int length = static_cast<int>(tokens.size());
  if (!cache().hold(lease, tokens.first(kind == Kind::kPage ? length - kPageTokens : length), length,
                    scheduler_.pending_moves())) {
    return false;
  }
  bool copied = true;
  if (kind == Kind::kPage) {
    copy({StatePlace::kPage, lease.pages().back()}, Direction::kIn, from);
    cache().publish(lease, tokens);
  } else if (const std::optional<int> snapshot = cache().reserve_snapshot()) {
    copy({StatePlace::kSnapshot, *snapshot}, Direction::kIn, from);
    cache().keep_snapshot({length, *snapshot, /*at_branch=*/true}, lease);
  } else {
    copied = false;
  }
  cache().release(lease);
  return copied;
}

// The cache's books are ahead of the memory until the pending moves are made.
void StatePort::copy(StatePlace place, Direction direction, std::span<std::byte> outside) {
  const std::vector<StateMove> moves = std::exchange(scheduler_.pending_moves(), {});
  std::vector<std::byte*> parts{outside.data()};
  for (Rank& rank : instance_.ranks()) parts.push_back(parts.back() + rank.runner().prefixes().at(place).size());
  ensure(parts.back() == outside.data() + outside.size(), "a saved page or snapshot is as large as the ranks' parts");
  instance_.on_ranks([&](Rank& rank, int index) {
    PrefixStore& store = rank.runner().prefixes();
    const std::span<std::byte> inside = store.at(place);
    rank.runner().gpu_pool().claim_pages(moves, std::span(&place.index, place.kind == StatePlace::kPage ? 1 : 0));
    rank.device().run([&] {
      store.issue(moves);
      if (direction == Direction::kIn) {
        rank.device().copy(inside.data(), parts[index], inside.size());
      } else {
        rank.device().copy(parts[index], inside.data(), inside.size());
      }
    });
  });
}

}  // namespace tandem
