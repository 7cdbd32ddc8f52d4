#include "experts/cache.h"

#include <utility>

namespace tandem {
namespace {

constexpr int kLane = H2dLink::kLanes - 1;  // the uploader has the others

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

void ExpertCache::note_picks(int layer, std::span<const Pick> picks) {
  const ExpertTable in_ram = store_.ram_table(layer);
  for (const Pick& pick : picks) {
    if (in_ram.slices[pick.expert * in_ram.slice_count].present()) policy_.note_pick(number_of({layer, pick.expert}));
  }
}

void ExpertCache::end_step() {
  if (!in_flight_.empty() && gpu_.h2d()->has_arrived(kLane)) enter_arrivals();
  std::vector<CachePolicy::Admission> admissions = policy_.end_step(in_flight_.empty());
  admissions_ += admissions.size();
  start_uploads(std::move(admissions));
}

void ExpertCache::start_uploads(std::vector<CachePolicy::Admission> admissions) {
  if (admissions.empty()) return;
  std::vector<Copy> copies;
  for (const auto& [expert, slot, evicted] : admissions) {
    if (evicted >= 0) store_.set_cached(id_of(evicted), nullptr);
    store_.add_copies(id_of(expert), address_of(slot), copies);
  }
  gpu_.h2d()->upload(kLane, copies);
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
