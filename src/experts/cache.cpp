#include "experts/cache.h"

#include <algorithm>
#include <utility>

namespace tandem {
namespace {

// The uploader has the other lanes.
constexpr int kLane = H2dLink::kLanes - 1;
constexpr int kTailLane = H2dLink::kLanes - 2;

int number_of(ExpertId id) { return id.layer * kMaxExperts + id.expert; }
ExpertId id_of(int number) { return {number / kMaxExperts, number % kMaxExperts}; }

}  // namespace

ExpertCache::ExpertCache(ExpertStore& store, Backend& gpu, int slots)
    : store_(store),
      gpu_(gpu),
      slot_bytes_(store.largest_expert_bytes()),
      memory_(gpu.allocate(slots * slot_bytes_)),
      policy_(store.layer_count() * kMaxExperts, slots) {}

void ExpertCache::fill() {
  await_uploads();
  std::vector<CachePolicy::Admission> admissions;
  for (const ExpertId id : store_.gpu_order()) {
    if (policy_.free_slots() > 0 && store_.misses(id)) admissions.push_back(policy_.admit(number_of(id)));
  }
  start_uploads(std::move(admissions));
  await_uploads();
}

void ExpertCache::clear() {
  await_uploads();
  for (const int number : policy_.clear()) store_.set_cached(id_of(number), nullptr);
}

void ExpertCache::note_pick(ExpertId id, bool teaches) {
  const ExpertTable in_ram = store_.ram_table(id.layer);
  if (in_ram.slices[id.expert * in_ram.slice_count].present()) policy_.note_pick(number_of(id), teaches);
}

void ExpertCache::note_tail(ExpertId id, StagedTail tail) {
  if (tail.address != nullptr) tails_.emplace_back(number_of(id), tail);
}

void ExpertCache::end_step() {
  if (!in_flight_.empty() && gpu_.h2d()->has_arrived(kLane)) enter_arrivals();
  std::vector<CachePolicy::Admission> admissions = policy_.end_step(in_flight_.empty());
  admissions_ += admissions.size();
  start_uploads(std::move(admissions));
  tails_.clear();
}

// A tail of gate or of up is the matrix's end. One of down is the end of each panel, and is used only if that is all.
void ExpertCache::add_copies(int number, std::byte* slot, std::vector<Copy>& uploads, std::vector<Copy>& from_tails) {
  const auto found = std::ranges::find(tails_, number, [](const auto& entry) { return entry.first; });
  if (found == tails_.end()) return store_.add_copies(id_of(number), slot, uploads);
  std::vector<Copy> slices;
  store_.add_copies(id_of(number), slot, slices);
  const ExpertSlice* whole = store_.ram_table(id_of(number).layer).shapes;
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
    if (evicted >= 0) store_.set_cached(id_of(evicted), nullptr);
    add_copies(expert, address_of(slot), uploads, from_tails);
  }
  if (!from_tails.empty()) {
    gpu_.h2d()->upload(kTailLane, from_tails);
    gpu_.h2d()->acquire(kTailLane);  // the next step's tails take their place
  }
  gpu_.h2d()->upload(kLane, uploads);
  in_flight_ = std::move(admissions);
}

void ExpertCache::await_uploads() {
  gpu_.run([&] { gpu_.h2d()->acquire(kLane); });
  enter_arrivals();
}

void ExpertCache::enter_arrivals() {
  for (const auto& arrival : std::exchange(in_flight_, {}))
    store_.set_cached(id_of(arrival.expert), address_of(arrival.slot));
  gpu_.h2d()->progress();  // drops the timings, which say little about a link shared with decoding
}

}  // namespace tandem
