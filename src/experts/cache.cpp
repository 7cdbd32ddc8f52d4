#include "experts/cache.h"

#include <algorithm>
#include <utility>

#include "base/error.h"

namespace tandem {
namespace {

// The uploader has the other lanes.
constexpr int kLane = H2dLink::kLanes - 1;
constexpr int kTailLane = H2dLink::kLanes - 2;
constexpr int kTradeLane = H2dLink::kLanes - 3;

constexpr size_t kMostTradesAtOnce = 32;
// Of one upload into free slots. What a step has missed waits behind it.
constexpr size_t kRefillBytes = size_t{1} << 30;
constexpr size_t kMostRefills = 128;

std::vector<std::byte*> cut_slots(std::span<const std::span<std::byte>> memory, size_t slot_bytes, int slots) {
  std::vector<std::byte*> addresses;
  for (std::span<std::byte> rest : memory) {
    for (; rest.size() >= slot_bytes && std::ssize(addresses) < slots; rest = rest.subspan(slot_bytes))
      addresses.push_back(rest.data());
  }
  ensure(std::ssize(addresses) == slots, "the cache's memory holds its slots");
  return addresses;
}

}  // namespace

ExpertCache::ExpertCache(ExpertStore& store, Backend& gpu, std::span<const std::span<std::byte>> memory, int slots)
    : store_(store),
      gpu_(gpu),
      order_(store.gpu_order()),
      slot_bytes_(store.largest_expert_bytes()),
      addresses_(cut_slots(memory, slot_bytes_, slots)),
      policy_(store.layer_count() * kMaxExperts, slots) {}

// The most popular first, and else in the store's order.
void ExpertCache::admit_to_free_slots(size_t most, std::vector<CachePolicy::Admission>& admissions) {
  std::vector<std::pair<float, int>> ranking;
  for (int place = 0; place < std::ssize(order_); ++place) {
    const ExpertId id = order_[place];
    if (store_.misses(id) && !holds(id)) ranking.emplace_back(-policy_.score(id.number()), place);
  }
  const size_t count = std::min({most, ranking.size(), static_cast<size_t>(policy_.free_slots())});
  std::ranges::partial_sort(ranking, ranking.begin() + static_cast<ptrdiff_t>(count));
  for (const auto& [score, place] : std::span(ranking).first(count))
    admissions.push_back(policy_.admit(order_[place].number()));
}

void ExpertCache::fill() {
  await_copies();
  std::vector<CachePolicy::Admission> admissions;
  admit_to_free_slots(SIZE_MAX, admissions);
  start_uploads(std::move(admissions));
  await_copies();
}

void ExpertCache::clear() {
  await_copies();
  for (const int number : policy_.clear()) store_.set_cached(ExpertId::of_number(number), nullptr);
  undo_trades();
}

std::vector<int> ExpertCache::slots_in(std::span<const std::span<std::byte>> memory) const {
  std::vector<int> slots;
  for (const std::span<std::byte> part : memory) {
    for (int slot = 0; slot < std::ssize(addresses_); ++slot) {
      if (addresses_[slot] < part.data() + part.size() && part.data() < addresses_[slot] + slot_bytes_)
        slots.push_back(slot);
    }
  }
  return slots;
}

void ExpertCache::withdraw(std::span<const std::span<std::byte>> memory) {
  const std::vector<int> slots = slots_in(memory);
  if (slots.empty()) return;
  await_copies();
  gpu_.run([&] {
    for (const auto& [from, to] : policy_.withdraw(slots)) {
      const ExpertId id = ExpertId::of_number(to.expert);
      if (to.evicted >= 0) store_.set_cached(ExpertId::of_number(to.evicted), nullptr);
      store_.set_cached(id, to.slot >= 0 ? addresses_[to.slot] : nullptr);
      if (to.slot >= 0) gpu_.copy(addresses_[to.slot], addresses_[from], store_.expert_bytes(id.layer));
    }
  });
}

void ExpertCache::restore(std::span<const std::span<std::byte>> memory) {
  for (const int slot : slots_in(memory)) policy_.restore(slot);
}

void ExpertCache::note_pick(ExpertId id, bool teaches) { policy_.note_pick(id.number(), teaches); }

void ExpertCache::note_tail(ExpertId id, StagedTail tail) {
  if (tail.address != nullptr) tails_.emplace_back(id.number(), tail);
}

// The few slots that trades free are left to the misses.
void ExpertCache::admit() {
  std::vector<CachePolicy::Admission> admissions =
      policy_.end_step([&](int number) { return store_.misses(ExpertId::of_number(number)); });
  if (policy_.free_slots() > static_cast<int>(kMostTradesAtOnce))
    admit_to_free_slots(std::clamp<size_t>(kRefillBytes / slot_bytes_, 1, kMostRefills), admissions);
  admissions_ += admissions.size();
  start_uploads(std::move(admissions));
}

// Trades end last, as this step may still be reading the slots that they free.
void ExpertCache::end_step() {
  if (!in_flight_.empty() && gpu_.h2d()->has_arrived(kLane)) enter_arrivals();
  if (in_flight_.empty()) {
    admit();
  } else {
    policy_.end_step_without_admitting();
  }
  tails_.clear();
  const bool is_full = policy_.free_slots() == 0;
  if (!trading_.empty() && gpu_.h2d()->has_arrived(kTradeLane)) finish_trades();
  if (trading_.empty() && is_full) start_trades(choose_trades());
}

// A tail of gate or of up is the matrix's end. One of down is the end of each panel, and is used only if that is all.
void ExpertCache::add_copies(int number, std::byte* slot, std::vector<Copy>& uploads, std::vector<Copy>& from_tails) {
  const auto found = std::ranges::find(tails_, number, [](const auto& entry) { return entry.first; });
  if (found == tails_.end()) return store_.add_copies(ExpertId::of_number(number), slot, uploads);
  std::vector<Copy> slices;
  store_.add_copies(ExpertId::of_number(number), slot, slices);
  const ExpertSlice* whole = store_.ram_table(ExpertId::of_number(number).layer).shapes;
  const ExpertSlice* tail = found->second.shapes;
  const std::byte* staged = found->second.address;
  for (const Copy& slice : slices) {
    size_t offset = 0;
    for (const Matrix ExpertSlice::* matrix : {&ExpertSlice::gate, &ExpertSlice::up, &ExpertSlice::down}) {
      const size_t bytes = (whole->*matrix).bytes();
      const size_t there = (tail->*matrix).panel_bytes == (whole->*matrix).panel_bytes ? (tail->*matrix).bytes() : 0;
      std::byte* target = static_cast<std::byte*>(slice.destination) + offset;
      if (there < bytes)
        uploads.push_back({target, static_cast<const std::byte*>(slice.source) + offset, bytes - there});
      if (there > 0) from_tails.push_back({target + bytes - there, staged, there});
      spared_bytes_ += there;
      staged += (tail->*matrix).bytes();
      offset += bytes;
    }
    ++whole;
    ++tail;
  }
}

void ExpertCache::start_uploads(std::vector<CachePolicy::Admission> admissions) {
  if (admissions.empty()) return;
  std::vector<Copy> uploads;
  std::vector<Copy> from_tails;
  for (const auto& [expert, slot, evicted] : admissions) {
    if (evicted >= 0) store_.set_cached(ExpertId::of_number(evicted), nullptr);
    add_copies(expert, addresses_[slot], uploads, from_tails);
  }
  if (!from_tails.empty()) {
    gpu_.h2d()->upload(kTailLane, from_tails);
    gpu_.h2d()->acquire(kTailLane);  // the next step's tails take their place
  }
  gpu_.h2d()->upload(kLane, uploads);
  in_flight_ = std::move(admissions);
}

void ExpertCache::await_copies() {
  gpu_.run([&] {
    gpu_.h2d()->acquire(kLane);
    gpu_.h2d()->acquire(kTradeLane);
    finish_trades();
  });
  enter_arrivals();
}

void ExpertCache::enter_arrivals() {
  for (const auto& arrival : std::exchange(in_flight_, {}))
    store_.set_cached(ExpertId::of_number(arrival.expert), addresses_[arrival.slot]);
  gpu_.h2d()->progress();  // drops the timings, which say little about a link shared with decoding
}

// In each layer and class, the most popular cached expert and the least popular of those that reside on the GPU.
std::vector<ExpertCache::Trade> ExpertCache::choose_trades() const {
  const auto score = [&](ExpertId id) { return policy_.score(id.number()); };
  const auto gain = [&](const Trade& trade) { return score(trade.rising) - score(trade.sinking); };
  std::vector<Trade> trades;
  for (int layer = 0; layer < store_.layer_count(); ++layer) {
    if (!store_.any_on_gpu(layer) || !store_.is_pinned(layer)) continue;
    for (int first = 0; first < store_.classes(); ++first) {
      std::optional<ExpertId> rising;
      std::optional<ExpertId> sinking;
      for (ExpertId id{layer, first}; id.expert < std::ssize(store_.layer(layer).experts);
           id.expert += store_.classes()) {
        if (store_.residence(id) == Residence::kGpu) {
          if (!sinking || score(id) < score(*sinking)) sinking = id;
        } else if (store_.is_on_gpu(id) && (!rising || score(id) > score(*rising))) {
          rising = id;
        }
      }
      if (rising && sinking && gain({*rising, *sinking}) > CachePolicy::kLeadInPicks)
        trades.push_back({*rising, *sinking});
    }
  }
  if (trades.empty()) return trades;
  std::erase_if(trades, [&, lowest = policy_.lowest_score()](const Trade& one) { return score(one.sinking) > lowest; });
  std::ranges::sort(trades, std::greater{}, gain);
  trades.erase(trades.begin() + static_cast<ptrdiff_t>(std::min(trades.size(), kMostTradesAtOnce)), trades.end());
  return trades;
}

void ExpertCache::start_trades(std::vector<Trade> trades) {
  if (trades.empty()) return;
  std::vector<Copy> downloads;
  for (Trade& trade : trades) {
    trade.slot = policy_.withdraw_slot_of(trade.rising.number());
    store_.start_trade(trade.rising, trade.sinking, downloads);
  }
  gpu_.h2d()->release(kTradeLane);  // the step may still be fetching from that RAM
  gpu_.h2d()->download(kTradeLane, downloads);
  trades_ += trades.size();
  trading_ = std::move(trades);
}

void ExpertCache::finish_trades() {
  if (trading_.empty()) return;
  for (const auto& [rising, sinking, slot] : std::exchange(trading_, {})) {
    gpu_.copy(store_.finish_trade(rising, sinking), addresses_[slot], store_.expert_bytes(rising.layer));
    policy_.restore(slot);
  }
}

// One that has sunk as far as the disk stays there.
void ExpertCache::undo_trades() {
  for (const ExpertId rising : order_) {
    if (policy_.free_slots() == 0 || store_.first_residence(rising) != Residence::kGpu || !store_.misses(rising))
      continue;
    const auto sinking = std::ranges::find_if(order_, [&](ExpertId id) {
      return id.layer == rising.layer && store_.class_of(id.expert) == store_.class_of(rising.expert) &&
             store_.residence(id) == Residence::kGpu && store_.first_residence(id) != Residence::kGpu;
    });
    ensure(sinking != order_.end(), "another expert has the place that one has left");
    start_uploads({policy_.admit(rising.number())});
    await_copies();
    start_trades({{rising, *sinking}});
    await_copies();
  }
}

}  // namespace tandem
