#include "experts/dispatch.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "base/clock.h"
#include "base/error.h"

namespace tandem {
namespace {

constexpr SplitChoice kFirstChoice{.level = 2, .depth = 1};
constexpr float kPopularityHalfLifeSteps = 4096;

}  // namespace

size_t ExpertDispatch::staging_bytes(size_t expert_bytes) {
  constexpr size_t kWantedBytes = size_t{1} << 30;  // about what the link carries during a large batch's attention
  const size_t one_in_each_lane = PrefillUploader::kLanes * expert_bytes;
  return expert_bytes == 0 ? 0 : std::clamp<size_t>(kWantedBytes / one_in_each_lane, 1, 16) * one_in_each_lane;
}

ExpertDispatch::ExpertDispatch(ExpertStore& store, Backend& device, Backend& cpu, const DispatchOptions& options)
    : store_(store),
      device_(device),
      cpu_(cpu),
      options_(options),
      popularity_(store.layer_count() * kMaxExperts, kPopularityHalfLifeSteps) {
  for (int layer = 0; layer < store.layer_count(); ++layer)
    pick_totals_.emplace_back(store.layer(layer).experts.size());
  if (options.disk_slots > 0) disk_memory_ = device.allocate_mapped(options.disk_slots * store.largest_expert_bytes());
  bool any_off_gpu = false;
  for (int layer = 0; layer < store.layer_count(); ++layer) any_off_gpu = any_off_gpu || store.any_off_gpu(layer);
  if (device.h2d() == nullptr || !any_off_gpu) return;
  const size_t bytes = staging_bytes(store.largest_expert_bytes());
  staging_ = device.allocate(bytes);
  split_.emplace(store, device, std::span(staging_.get(), bytes));
  uploader_.emplace(store, device, std::span(staging_.get(), bytes),
                    PrefillUploader::Options{options.pcie_share, !options.deterministic});
  if (options.cache_slots > 0) cache_.emplace(store, device, options.cache_memory, options.cache_slots);
}

size_t ExpertDispatch::pin_experts(ThreadPool& pool) {
  if (!split_) return 0;
  unpinned_bytes_ = store_.pin(pool);
  any_layer_fetches_ = false;
  for (int layer = 0; layer < store_.layer_count(); ++layer)
    any_layer_fetches_ = any_layer_fetches_ || (store_.any_off_gpu(layer) && store_.is_pinned(layer));
  return unpinned_bytes_;
}

void ExpertDispatch::prepare(ThreadPool& pool) {
  is_prepared_ = true;
  if (options_.disk_slots > 0)
    disk_.emplace(store_, pool, std::move(disk_memory_), options_.disk_slots, cache(),
                  options_.deterministic ? nullptr : &popularity_);
  if (!split_) return;
  if (unpinned_bytes_ > 0) device_.h2d()->enable_staging();
  if (cache_) cache_->fill();
  for (std::vector<uint32_t>& totals : pick_totals_) std::ranges::fill(totals, 0);  // those of the trial steps
}

SplitChoice ExpertDispatch::choose(const ExpertStep& step) {
  if (!step.splits() || step.pass == ExpertStep::kNoExperts) return {};
  if (!split_) return {0, options_.guess_depth.value_or(disk_ ? 1 : 0)};
  SplitChoice lowest;
  SplitChoice highest{SplitChoice::kTopLevel, SplitChoice::kMostDepth};
  if (options_.deterministic) lowest = highest = kFirstChoice;
  if (options_.pcie_share)
    lowest.level = highest.level = static_cast<int>(std::lround(*options_.pcie_share * SplitChoice::kTopLevel));
  if (options_.guess_depth) lowest.depth = highest.depth = *options_.guess_depth;
  if (!any_layer_fetches_) lowest.level = highest.level = 0;
  const unsigned size = std::bit_ceil(static_cast<unsigned>(step.tokens));
  if (static_cast<int>(size / 2 + 1) * store_.layer(0).picks > kMaxGuesses) lowest.depth = highest.depth = 0;
  SplitTuner& tuner = tuners_.try_emplace({step.pass, size}, kFirstChoice, lowest, highest).first->second;
  if (!tuner.takes_part(step.tokens)) return tuner.current();
  tuner_ = &tuner;
  return tuner.choice();
}

void ExpertDispatch::begin_step(const ExpertStep& step, SplitChoice choice, int first_layer) {
  step_ = step;
  choice_ = choice;
  next_layer_ = first_layer;
  draft_picks_.clear();
  started_ = monotonic_seconds();
  before_ = traffic_;
  store_.publish();
  if (uploader_ && !step.splits()) uploader_->begin_step(step.tokens, first_layer);
  if (disk_ && step.pass != ExpertStep::kNoExperts) disk_->begin_step(step.tokens, first_layer);
}

void ExpertDispatch::update_cache() {
  if (!cache_learns()) return;
  cache_->end_step();
  store_.publish();
}

void ExpertDispatch::end_step() {
  if (disk_) {
    traffic_.disk_bytes = disk_->reader().bytes();
    traffic_.disk_seconds = disk_->reader().waited_seconds();
  }
  if (step_.splits() && step_.pass == ExpertStep::kModel) popularity_.end_step();
  ExpertTraffic own = traffic_;
  own.add(before_, -1);
  if (SplitTuner* tuner = std::exchange(tuner_, nullptr))
    tuner->record(monotonic_seconds() - started_ - own.disk_seconds, own.missed_bytes - own.disk_bytes);
  if (uploader_) uploader_->end_step();
}

void ExpertDispatch::confirm(std::bitset<kShortStepRows> rows) {
  for (const auto& [row, id] : std::exchange(draft_picks_, {})) {
    if (!rows[row]) continue;
    popularity_.add(id.number());
    if (cache_learns()) cache_->note_pick(id, /*teaches=*/true);
  }
}

// The fetch kernel can read only pinned RAM, so in other layers the CPU computes the whole of each miss.
TailSplit::Job ExpertDispatch::job_of(int layer) const {
  return {layer, {store_.is_pinned(layer) ? choice_.level : 0, choice_.depth}, step_.tokens, guesses_};
}

bool ExpertDispatch::wants_guesses(int layer) const {
  return choice_.depth > 0 && store_.any_off_gpu(layer) && step_.tokens * store_.layer(layer).picks <= kMaxGuesses;
}

void ExpertDispatch::guess(int layer, const Pick* guesses) {
  const int count = step_.tokens * store_.layer(layer).picks;
  if (HostLink* link = device_.host_link()) {
    guesses_ = guesses;
    guessed_layer_ = layer;
    link->send_guesses(guesses, count);
  } else {
    for (const Pick& guess : std::span(guesses, count)) guessed_.push_back(guess.expert);
    if (disk_) disk_->guess(layer, guessed_);
  }
}

void ExpertDispatch::fetch_guessed() {
  if (guesses_ == nullptr) return;
  device_.h2d()->mark_fetch();
  split_->fetch_guessed(job_of(guessed_layer_));
}

void ExpertDispatch::anticipate(const TailSplit::Job& job, std::span<const int> guesses,
                                const std::function<bool()>& stop) {
  guessed_.assign(guesses.begin(), guesses.end());
  if (disk_) disk_->guess(job.layer, guesses);
  for (const int expert : guesses) {
    if (store_.misses({job.layer, expert}) && std::ranges::count(guessed_misses_, expert) == 0)
      guessed_misses_.push_back(expert);
  }
  if (!guessed_misses_.empty() && !stop()) cpu_.warm_experts(split_->fronts(job), guessed_misses_, stop);
}

// Where the CPU has no share, it gets only the picks, to choose the uploads by.
Rows ExpertDispatch::exchanged(int layer, Rows rows) {
  return step_.splits() || uploader_->cpu_helps(layer) ? rows : rows.columns(0, 0);
}

void ExpertDispatch::start(int layer, Rows x, const Pick* picks) {
  if (!offloads(layer)) return;
  device_.h2d()->mark_fetch();
  device_.host_link()->send(exchanged(layer, x), picks, store_.layer(layer).picks);
  split_->start_fetch(job_of(layer), picks);
}

void ExpertDispatch::finish(int layer, Rows x, const Pick* picks, Rows out, const std::function<void()>& write_out) {
  const size_t pick_count = static_cast<size_t>(x.count) * store_.layer(layer).picks;
  next_layer_ = layer + 1;
  HostLink* link = device_.host_link();
  if (link == nullptr) {
    write_out();
    count_picks(layer, {picks, pick_count});
    teach(job_of(layer), {picks, pick_count});
    run_on_cpu(store_.miss_table(layer), x, picks, out);
    run_from_disk(x, picks, out);
    return;
  }
  if (cache_ || store_.any_on_gpu(layer)) {
    device_.add_experts_to(store_.gpu_table(layer), x, picks, [&] {
      write_out();
      return out;
    });
  } else {
    write_out();
  }
  if (!store_.any_off_gpu(layer)) return;

  const TailSplit::Job job = job_of(layer);
  guesses_ = nullptr;
  split_->add_tails(job, x, picks, out);
  link->receive(
      [=, this](Rows host_x, const Pick* host_picks, Rows host_out) {
        count_picks(layer, {host_picks, pick_count});
        teach(job, {host_picks, pick_count});
        guessed_misses_.clear();
        const bool uploads = !step_.splits();
        double start = monotonic_seconds();
        const ExpertTable table =
            uploads ? uploader_->share_out(layer, counts_, disk_ ? &disk_->reader() : nullptr, x, picks, out)
                    : split_->fronts(job);
        if (host_x.width == 0) return;
        if (!store_.is_pinned(layer) || disk_) start = monotonic_seconds();  // those waits are not the CPU's time
        cpu_.clear(host_out);
        run_on_cpu(table, host_x, host_picks, host_out);
        if (uploads) {
          uploader_->note_cpu_seconds(monotonic_seconds() - start);
        } else {
          run_from_disk(host_x, host_picks, host_out);
        }
      },
      exchanged(layer, out),
      [=, this](std::span<const int> guesses, const std::function<bool()>& stop) { anticipate(job, guesses, stop); });
}

void ExpertDispatch::teach(const TailSplit::Job& job, std::span<const Pick> picks) {
  if (!step_.splits() || !is_prepared_) return;
  const int per_token = store_.layer(job.layer).picks;
  for (int index = 0; index < std::ssize(picks); ++index) {
    const ExpertId id{job.layer, picks[index].expert};
    const int row = index / per_token;
    const bool teaches = step_.decoding[row] && !step_.drafts[row];
    if (teaches) popularity_.add(id.number());
    if (step_.drafts[row]) draft_picks_.emplace_back(row, id);
    if (!cache_learns()) continue;
    cache_->note_pick(id, teaches);
    // The cache takes the first that it hears of.
    if (store_.misses(id)) cache_->note_tail(id, split_->find_tail(job, id.expert, index, guessed_misses_));
  }
}

void ExpertDispatch::count_picks(int layer, std::span<const Pick> picks) {
  const auto bytes = static_cast<double>(store_.expert_bytes(layer));
  counts_.assign(store_.layer(layer).experts.size(), 0);
  for (const Pick& pick : picks) {
    ++pick_totals_[layer][pick.expert];
    if (counts_[pick.expert]++ > 0) continue;
    traffic_.used_bytes += bytes;
    const ExpertId id{layer, pick.expert};
    if (store_.is_on_gpu(id)) continue;
    traffic_.missed_bytes += bytes;
    // The kernels pass over an expert that their table lacks, as the trial steps need.
    ensure(!is_prepared_ || store_.misses(id) || (disk_ && store_.residence(id) == Residence::kDisk),
           "every picked expert is on the GPU, in RAM or on disk");
  }
  if (disk_) disk_->start(layer, counts_);
  const size_t per_token = store_.layer(layer).picks;
  for (size_t index = 0; index < guessed_.size(); ++index) {
    const std::span<const Pick> own = picks.subspan(index / per_token * per_token, per_token);
    traffic_.guesses += 1;
    traffic_.right_guesses += std::ranges::count(own, guessed_[index], &Pick::expert) > 0 ? 1 : 0;
  }
  guessed_.clear();
}

void ExpertDispatch::run_from_disk(Rows x, const Pick* picks, Rows out) {
  if (disk_) disk_->deliver(step_.splits(), [&](const ExpertTable& table) { run_on_cpu(table, x, picks, out); });
}

void ExpertDispatch::run_on_cpu(const ExpertTable& table, Rows x, const Pick* picks, Rows out) {
  const double start = monotonic_seconds();
  cpu_.add_experts(table, x, picks, out);
  traffic_.cpu_seconds += monotonic_seconds() - start;
}

}  // namespace tandem
