#include "experts/dispatch.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/clock.h"

namespace tandem {
namespace {

constexpr int kFirstLevel = 2;

}  // namespace

size_t ExpertDispatch::staging_bytes(size_t expert_bytes) {
  constexpr size_t kWantedBytes = size_t{1} << 30;  // about what the link carries during a large batch's attention
  const size_t one_in_each_lane = PrefillUploader::kLanes * expert_bytes;
  return expert_bytes == 0 ? 0 : std::clamp<size_t>(kWantedBytes / one_in_each_lane, 1, 16) * one_in_each_lane;
}

ExpertDispatch::ExpertDispatch(ExpertStore& store, Backend& device, Backend& cpu, const DispatchOptions& options)
    : store_(store), device_(device), cpu_(cpu), options_(options) {
  for (int layer = 0; layer < store.layer_count(); ++layer)
    pick_totals_.emplace_back(store.layer(layer).experts.size());
  // Experts go to the GPU in order of id and then of layer, so if any is left in RAM, the last layer has one.
  if (device.h2d() == nullptr || store.layer_count() == 0 || !store.any_in_ram(store.layer_count() - 1)) return;
  const size_t bytes = staging_bytes(store.largest_expert_bytes());
  staging_ = device.allocate(bytes);
  split_.emplace(store, device, std::span(staging_.get(), bytes));
  uploader_.emplace(store, device, std::span(staging_.get(), bytes),
                    PrefillUploader::Options{options.pcie_share, !options.deterministic});
  if (options.cache_slots > 0) cache_.emplace(store, device, options.cache_slots);
}

size_t ExpertDispatch::pin_experts(ThreadPool& pool) {
  if (!split_) return 0;
  unpinned_bytes_ = store_.pin(pool);
  any_layer_fetches_ = false;
  for (int layer = 0; layer < store_.layer_count(); ++layer)
    any_layer_fetches_ = any_layer_fetches_ || (store_.any_in_ram(layer) && store_.is_pinned(layer));
  return unpinned_bytes_;
}

void ExpertDispatch::prepare() {
  if (!split_) return;
  if (unpinned_bytes_ > 0) device_.h2d()->enable_staging();
  if (cache_) cache_->fill();
  for (std::vector<uint32_t>& totals : pick_totals_) std::ranges::fill(totals, 0);  // those of the trial steps
}

int ExpertDispatch::choose_variant(int tokens) {
  if (!split_ || !any_layer_fetches_) return 0;
  const int highest = split_->highest_level(tokens);
  if (options_.pcie_share) return std::min<int>(highest, std::lround(*options_.pcie_share * TailSplit::kTopLevel));
  if (options_.deterministic) return std::min(highest, kFirstLevel);
  tuner_ = &tuners_.try_emplace(tokens, kFirstLevel, highest).first->second;
  return tuner_->level();
}

void ExpertDispatch::begin_step(int tokens, bool decoding, int variant, int first_layer) {
  decoding_ = decoding;
  next_layer_ = first_layer;
  level_ = 0;
  started_ = monotonic_seconds();
  missed_before_ = traffic_.missed_bytes;
  store_.publish();
  if (!split_) return;
  if (decoding) {
    level_ = std::min(variant, split_->highest_level(tokens));
  } else {
    uploader_->begin_step(tokens, first_layer);
  }
}

void ExpertDispatch::end_step() {
  const double missed = traffic_.missed_bytes - missed_before_;
  if (TailTuner* tuner = std::exchange(tuner_, nullptr)) tuner->record(monotonic_seconds() - started_, missed);
  if (uploader_) uploader_->end_step();
  if (cache_learns()) cache_->end_step();
}

void ExpertDispatch::start(int layer, Rows x, const Pick* picks) {
  if (!split_ || !store_.any_in_ram(layer)) return;
  device_.host_link()->send(x, picks, store_.layer(layer).picks);
  split_->start_fetch(layer, level_of(layer), picks, x.count);
}

void ExpertDispatch::finish(int layer, Rows x, const Pick* picks, Rows out) {
  const size_t pick_count = static_cast<size_t>(x.count) * store_.layer(layer).picks;
  next_layer_ = layer + 1;
  HostLink* link = device_.host_link();
  if (link == nullptr) {
    count_picks(layer, {picks, pick_count});
    run_on_cpu(store_.miss_table(layer), x, picks, out);
    return;
  }
  if (cache_ || store_.any_on_gpu(layer)) device_.add_experts(store_.gpu_table(layer), x, picks, out);
  if (!store_.any_in_ram(layer)) return;

  split_->add_tails(layer, level_of(layer), x, picks, out);
  link->receive(
      [=, this, level = level_of(layer)](Rows host_x, const Pick* host_picks, Rows host_out) {
        count_picks(layer, {host_picks, pick_count});
        if (cache_learns()) cache_->note_picks(layer, {host_picks, pick_count});
        const bool prefills = !decoding_;
        double start = monotonic_seconds();
        const ExpertTable table =
            prefills ? uploader_->share_out(layer, counts_, x, picks, out) : split_->fronts(layer, level);
        if (!store_.is_pinned(layer)) start = monotonic_seconds();  // waiting for the staging buffer is the link's time
        cpu_.clear(host_out);
        run_on_cpu(table, host_x, host_picks, host_out);
        if (prefills) uploader_->note_cpu_seconds(monotonic_seconds() - start);
      },
      out);
}

void ExpertDispatch::count_picks(int layer, std::span<const Pick> picks) {
  const auto bytes = static_cast<double>(store_.expert_bytes(layer));
  counts_.assign(store_.layer(layer).experts.size(), 0);
  for (const Pick& pick : picks) {
    ++pick_totals_[layer][pick.expert];
    if (counts_[pick.expert]++ > 0) continue;
    traffic_.used_bytes += bytes;
    if (store_.misses({layer, pick.expert})) traffic_.missed_bytes += bytes;
  }
}

void ExpertDispatch::run_on_cpu(const ExpertTable& table, Rows x, const Pick* picks, Rows out) {
  const double start = monotonic_seconds();
  cpu_.add_experts(table, x, picks, out);
  traffic_.cpu_seconds += monotonic_seconds() - start;
}

}  // namespace tandem
