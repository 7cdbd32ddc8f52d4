#include "experts/prefill_uploader.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

namespace tandem {
namespace {

// With this many tokens for each expert, nearly all will be needed, so uploads need not wait for the router.
constexpr int kTokensToShipAhead = 4;
constexpr double kFirstStagedCost = 1 / 6e9;  // about one core's memcpy
constexpr double kLearningRate = 0.4;
constexpr double kHopeForIdlePipe = 0.98;     // lowers the estimate of an unused pipe, so that it is tried again
constexpr double kHopeForUnsentRows = 0.998;  // slower, as a try then costs the CPU's time for many experts
constexpr size_t kLeastExpertsToSave = 4;

void learn(double& cost, double seconds, double bytes) {
  cost = bytes > 0 ? cost + kLearningRate * (seconds / bytes - cost) : cost * kHopeForIdlePipe;
}

}  // namespace

int balance_pipes(std::span<const int> tokens, double backlog, const PipeCosts& costs) {
  double cpu_seconds = 0;
  for (const int count : tokens) cpu_seconds += cpu_work(count) * costs.cpu;
  int uploaded = 0;
  while (uploaded < std::ssize(tokens) && (backlog + uploaded + 1) * costs.link < cpu_seconds) {
    cpu_seconds -= cpu_work(tokens[uploaded++]) * costs.cpu;
  }
  return uploaded;
}

int count_worth_staging(std::span<const int> tokens, const PipeCosts& costs) {
  return static_cast<int>(
      std::ranges::count_if(tokens, [&](int count) { return cpu_work(count) * costs.cpu > costs.link; }));
}

PrefillUploader::PrefillUploader(const ExpertStore& store, Backend& gpu, std::span<std::byte> staging, Options options)
    : store_(store),
      gpu_(gpu),
      staging_(staging),
      options_(options),
      slot_bytes_(store.largest_expert_bytes()),
      lane_experts_(staging.size() / slot_bytes_ / kLanes),
      table_entries_(store.largest_table_entries()),
      lane_tables_{gpu.allocate(kLanes * table_entries_ * sizeof(ExpertSlice))},
      staged_table_count_(table_entries_ / lane_experts_ + size_t{3} * kLanes),
      staged_tables_{gpu.allocate_mapped(staged_table_count_ * table_entries_ * sizeof(ExpertSlice))} {
  for (int layer = 0; layer < store.layer_count(); ++layer)
    latest_counts_.emplace_back(store.layer(layer).experts.size(), 1);
  for (Experience& staged : staged_by_size_) staged.costs.link = kFirstStagedCost;
}

PrefillUploader::Experience& PrefillUploader::experience_of(int layer) {
  return (store_.is_pinned(layer) ? pinned_by_size_ : staged_by_size_)
      .at(std::bit_width(static_cast<unsigned>(tokens_)));
}

void PrefillUploader::begin_step(int tokens, int first_layer) {
  tokens_ = tokens;
  experience_ = &experience_of(std::max(store_.model_layers() - 1, 0));
  ship_ahead(first_layer);
}

void PrefillUploader::end_step() {
  for (; !shipped_.empty(); shipped_.pop_front()) {
    gpu_.h2d()->acquire(shipped_.front().lane);
    gpu_.h2d()->release(shipped_.front().lane);
  }
}

std::vector<int> PrefillUploader::misses_by_count(int layer, const std::vector<int>& counts) const {
  std::vector<int> experts;
  for (int expert = 0; expert < std::ssize(counts); ++expert) {
    if (counts[expert] > 0 && store_.misses({layer, expert})) experts.push_back(expert);
  }
  std::ranges::stable_sort(experts, std::greater{}, [&](int expert) { return counts[expert]; });
  return experts;
}

int PrefillUploader::choose_count(int layer, const std::vector<int>& experts, const std::vector<int>& counts) {
  // The uploads that have finished are mostly those of the layer before.
  const UploadProgress progress = gpu_.h2d()->progress();
  Experience& before = *std::exchange(experience_, &experience_of(layer));
  if (options_.share) return static_cast<int>(std::lround(*options_.share * static_cast<double>(experts.size())));
  double backlog = 0;
  if (options_.learn && !experts.empty()) {
    learn(before.costs.link, progress.seconds, progress.finished_bytes);
    backlog = progress.pending_bytes / static_cast<double>(store_.expert_bytes(layer));
  }
  std::vector<int> tokens(experts.size());
  std::ranges::transform(experts, tokens.begin(), [&](int expert) { return counts[expert]; });
  return store_.is_pinned(layer) ? balance_pipes(tokens, backlog, experience_->costs)
                                 : count_worth_staging(tokens, experience_->costs);
}

// The rows and their sums cross the link too, and the GPU waits for both. In a step of many thousands of tokens, they
// are larger than the few experts that the CPU has time for.
bool PrefillUploader::outweighs_rows(int layer, size_t cpu_experts, Rows x) const {
  if (!options_.learn || options_.share || !store_.is_pinned(layer)) return true;
  const size_t rows_as_experts = 2 * sizeof(float) * x.count * x.width / store_.expert_bytes(layer);
  return rows_as_experts < cpu_experts + kLeastExpertsToSave;
}

ExpertTable PrefillUploader::share_out(int layer, const std::vector<int>& counts, DiskReader* disk, Rows x,
                                       const Pick* picks, Rows out) {
  latest_counts_[layer] = counts;
  std::vector<int> experts = misses_by_count(layer, counts);
  const size_t missed = experts.size();
  for (const Shipment& shipment : shipped_) {
    std::erase_if(experts, [&](int expert) { return std::ranges::count(shipment.experts, expert) > 0; });
  }
  std::span<const int> to_ship = std::span(experts).first(choose_count(layer, experts, counts));
  if (!std::exchange(experience_->cpu_helps, outweighs_rows(layer, experts.size() - to_ship.size(), x))) {
    to_ship = experts;
    experience_->costs.cpu *= kHopeForUnsentRows;
  }
  const std::span<const int> for_cpu = std::span(experts).subspan(to_ship.size());
  experience_->uploaded = static_cast<int>(missed - for_cpu.size());

  // A lane is refilled as soon as the kernels that read it have been issued.
  while (!to_ship.empty() || !shipped_.empty()) {
    if (!to_ship.empty() && shipped_.size() < kLanes) {
      shipped_.push_back(ship(layer, to_ship.first(std::min(lane_experts_, to_ship.size()))));
      to_ship = to_ship.subspan(shipped_.back().experts.size());
    } else {
      compute(layer, shipped_.front(), counts, x, picks, out);
      shipped_.pop_front();
    }
  }
  if (disk != nullptr) {
    disk->deliver(lane_experts_, [&](std::span<const int> from_disk, std::span<const std::byte* const> packed) {
      const Shipment shipment = ship(layer, from_disk, packed);
      compute(layer, shipment, counts, x, picks, out);
      while (!gpu_.h2d()->has_arrived(shipment.lane)) std::this_thread::yield();
    });
  }
  ship_ahead(layer + 1);

  ExpertTable table = store_.miss_table(layer);
  cpu_slices_.assign(static_cast<size_t>(table.experts) * table.slice_count, {});
  cpu_work_bytes_ = 0;
  for (const size_t expert : for_cpu) {
    std::copy_n(table.slices + expert * table.slice_count, table.slice_count, &cpu_slices_[expert * table.slice_count]);
    cpu_work_bytes_ += cpu_work(counts[expert]) * static_cast<double>(store_.expert_bytes(layer));
  }
  table.slices = cpu_slices_.data();
  return table;
}

void PrefillUploader::note_cpu_seconds(double seconds) {
  if (options_.learn && (cpu_work_bytes_ > 0 || experience_->uploaded > 0)) {
    learn(experience_->costs.cpu, seconds, cpu_work_bytes_);
  }
}

PrefillUploader::Shipment PrefillUploader::ship(int layer, std::span<const int> experts,
                                                std::span<const std::byte* const> packed) {
  const int lane = static_cast<int>(shipments_ % kLanes);
  ExpertSlice* table = staged_tables_.get() + shipments_++ % staged_table_count_ * table_entries_;
  std::fill_n(table, table_entries_, ExpertSlice{});
  std::vector<Copy> copies{{lane_tables_.get() + lane * table_entries_, table, table_entries_ * sizeof(ExpertSlice)}};
  std::byte* slot = staging_.data() + lane * lane_experts_ * slot_bytes_;
  for (size_t index = 0; index < experts.size(); ++index) {
    const ExpertId id{layer, experts[index]};
    if (packed.empty()) {
      store_.add_copies(id, slot, copies);
    } else {
      copies.push_back({slot, packed[index], store_.expert_bytes(layer)});
    }
    store_.describe_copy(id, slot, table);
    slot += slot_bytes_;
  }
  gpu_.h2d()->upload(lane, copies);
  return {lane, {experts.begin(), experts.end()}};
}

void PrefillUploader::compute(int layer, const Shipment& shipment, const std::vector<int>& counts, Rows x,
                              const Pick* picks, Rows out) {
  ExpertTable table = store_.gpu_table(layer);
  table.slices = lane_tables_.get() + shipment.lane * table_entries_;
  table.most_experts = static_cast<int>(shipment.experts.size());
  table.most_picks = 0;
  for (const int expert : shipment.experts) table.most_picks += counts[expert];
  gpu_.h2d()->acquire(shipment.lane);
  if (table.most_picks > 0) gpu_.add_experts(table, x, picks, out);
  gpu_.h2d()->release(shipment.lane);
}

// Keeps the link busy during attention, with the experts that had the most tokens last time.
void PrefillUploader::ship_ahead(int layer) {
  if (layer >= store_.model_layers() || !options_.learn || options_.share || !store_.is_pinned(layer)) return;
  if (tokens_ * store_.layer(layer).picks < kTokensToShipAhead * std::ssize(latest_counts_[layer])) return;
  const std::vector<int> experts = misses_by_count(layer, latest_counts_[layer]);
  const size_t count = std::min<size_t>(experts.size(), experience_of(layer).uploaded * 3 / 4);
  for (size_t first = 0; first + lane_experts_ <= count && shipped_.size() < kLanes; first += lane_experts_) {
    shipped_.push_back(ship(layer, std::span(experts).subspan(first, lane_experts_)));
  }
}

}  // namespace tandem
