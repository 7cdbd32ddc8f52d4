#include "tools/verify/reference_run.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "base/log.h"
#include "engine/startup/rank.h"

namespace tandem {
namespace {

double distance_or_infinity(double distance) { return std::isnan(distance) ? INFINITY : distance; }

double squared_length(std::span<const float> values) {
  return std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
}

class Comparer final : public BlockTap {
 public:
  Comparer(const TunedRun& tuned, ExpertStore& experts, ThreadPool& pool)
      : tuned_(tuned), experts_(experts), pool_(pool), buffers_(pool.size()) {}

  // Rounding decides between experts whose scores are all but equal, so there the tuned path's choice is followed.
  void on_picks(const Pass& pass, int layer, Pick* picks, int picks_per_token) override {
    const std::span<const Pick> tuned = tuned_.blocks[differences_.size()].picks;
    const auto exists = [&](const Pick& pick) {
      return pick.expert >= 0 && pick.expert < std::ssize(experts_.layer(layer).experts);
    };
    for (size_t first = 0; first < tuned.size(); first += picks_per_token) {
      const std::span<const Pick> theirs = tuned.subspan(first, picks_per_token);
      if (std::ranges::is_permutation(theirs, std::span(picks + first, picks_per_token), {}, &Pick::expert,
                                      &Pick::expert))
        continue;
      current_.other_picks += 1.0 / pass.step.count;
      if (std::ranges::all_of(theirs, exists)) std::ranges::copy(theirs, picks + first);
    }
    load_only(layer, {picks, tuned.size()});
  }

  void on_output(const Pass& /*pass*/, Rows output) override {
    const std::span<const float> tuned = tuned_.blocks[differences_.size()].output;
    std::vector<double> lengths;
    lengths.reserve(output.count);
    for (int row = 0; row < output.count; ++row)
      lengths.push_back(squared_length({output.row(row), static_cast<size_t>(output.width)}));
    // An output that all but cancels keeps the rounding of its terms.
    const double least_length = std::max(median(lengths), 1e-30);
    for (int row = 0; row < output.count; ++row) {
      double squares = 0;
      for (int column = 0; column < output.width; ++column) {
        const float theirs = tuned[static_cast<size_t>(row) * output.width + column];
        squares += std::pow(theirs - output.row(row)[column], 2);
        if (std::isfinite(theirs)) output.row(row)[column] = theirs;
      }
      const double distance = distance_or_infinity(std::sqrt(squares / std::max(lengths[row], least_length)));
      if (distance > current_.worst) current_ = {distance, row, current_.other_picks};
    }
    differences_.push_back(std::exchange(current_, {}));
    report_progress();
  }

  [[nodiscard]] const std::vector<BlockDifference>& differences() const { return differences_; }

 private:
  void load_only(int layer, std::span<const Pick> picks) {
    if (layer > 0) experts_.discard(layer - 1);
    std::set<int> distinct;
    for (const Pick& pick : picks) distinct.insert(pick.expert);
    const std::vector needed(distinct.begin(), distinct.end());
    pool_.parallel_for(static_cast<int>(needed.size()),
                       [&](int index, int worker) { experts_.load_job({layer, needed[index]}).run(buffers_[worker]); });
  }

  void report_progress() {
    constexpr double kReportSeconds = 10;
    if (monotonic_seconds() - reported_ < kReportSeconds) return;
    reported_ = monotonic_seconds();
    log::info("The reference has run {} of {} layers", differences_.size() / 2, tuned_.blocks.size() / 2);
  }

  const TunedRun& tuned_;
  ExpertStore& experts_;
  ThreadPool& pool_;
  std::vector<ReadBuffer> buffers_;
  BlockDifference current_;
  std::vector<BlockDifference> differences_;
  double reported_ = monotonic_seconds();
};

// By place rather than by token, as near ties may change places. The chosen token is compared as itself.
double largest_logprob_difference(std::span<const Sample> tuned, std::span<const Sample> reference) {
  double largest = 0;
  const auto note = [&](const TokenLogprob& a, const TokenLogprob& b) {
    largest = std::max(largest, distance_or_infinity(a.token < 0 ? INFINITY : std::abs(a.logprob - b.logprob)));
  };
  for (size_t draw = 0; draw < tuned.size(); ++draw) {
    note(tuned[draw].chosen, reference[draw].chosen);
    for (int place = 0; place < kComparedLogprobs; ++place) note(tuned[draw].top[place], reference[draw].top[place]);
  }
  return largest;
}

}  // namespace

Differences compare_with_reference(EngineOptions options, const TunedRun& tuned) {
  const int length = static_cast<int>(tuned.tokens.size());
  options.device = DeviceChoice::kCpu;
  options.cpu_isa = "reference";
  options.ranks = 1;
  options.step_tokens = options.context_length = length;
  Hardware hardware(options);
  const ModelSources sources = open_model(options);
  const DeclaredModel model(options, sources, hardware.workers());
  const RankModel& whole = model.by_rank().front();
  Station& station = hardware.stations().front();
  const MemoryPlan plan{.slots = 1, .pages = ceil_div(length, kPageTokens), .context_length = length};
  Rank rank(station, whole, model.demand(options, hardware.memory_on_hand()).limits.front(), plan, options, nullptr);

  std::vector<LoadJob> jobs;
  whole.parts->weights.add_load_jobs(rank.cpu(), jobs);
  Loading loading;
  loading.add(jobs);
  loading.run(station.pool, jobs);

  std::vector<int32_t> pages(plan.pages);
  std::iota(pages.begin(), pages.end(), 0);
  Batch batch{{{tuned.tokens, 0, 0, pages}}};
  for (int draw = 0; draw < std::ssize(tuned.samples); ++draw) {
    batch.draws.push_back({tuned.prompt_tokens - 1 + draw,
                           {.given_token = tuned.samples[draw].chosen.token, .top_count = kComparedLogprobs}});
  }
  Comparer comparer(tuned, whole.parts->experts, station.pool);
  Stops never(batch, 1);
  rank.runner().set_tap(comparer);
  rank.runner().prepare(batch, {});
  rank.runner().run(batch, never);
  return {comparer.differences(), largest_logprob_difference(tuned.samples, rank.runner().samples(batch)),
          limits_for(whole)};
}

}  // namespace tandem
