#pragma once

#include <bitset>
#include <map>
#include <optional>

#include "experts/disk_tier.h"
#include "experts/prefill_uploader.h"
#include "experts/tail_split.h"

namespace tandem {

struct DispatchOptions {
  int cache_slots = 0;
  std::optional<double> pcie_share;                // of the misses; by default live timings decide
  std::optional<int> guess_depth;                  // the same, for SplitChoice::depth
  bool deterministic = false;                      // nothing depends on timings or on earlier steps
  int disk_slots = 0;                              // if any expert is on disk
  std::vector<std::span<std::byte>> cache_memory;  // on the GPU, with room for the cache's slots
};

// Totals since the start, for layers that have experts off the GPU. An expert counts once for each step.
struct ExpertTraffic {
  double used_bytes = 0;
  double missed_bytes = 0;
  double cpu_seconds = 0;
  double guesses = 0;
  double right_guesses = 0;  // that their token then picked
  double disk_bytes = 0;     // of the missed
  double disk_seconds = 0;   // of waiting for those

  void add(const ExpertTraffic& other, double factor) {
    used_bytes += factor * other.used_bytes;
    missed_bytes += factor * other.missed_bytes;
    cpu_seconds += factor * other.cpu_seconds;
    guesses += factor * other.guesses;
    right_guesses += factor * other.right_guesses;
    disk_bytes += factor * other.disk_bytes;
    disk_seconds += factor * other.disk_seconds;
  }
};

// What the experts need to know of a step.
struct ExpertStep {
  enum Pass : uint8_t { kModel, kDraftHead, kNoExperts };

  int tokens = 0;
  // The rows that continue a reply. If there are any, the step is short, its misses are shared by TailSplit, and it may
  // be recorded and replayed. The cache learns from these rows alone.
  std::bitset<kShortStepRows> decoding;
  std::bitset<kShortStepRows> drafts;  // of those; they teach only once they are confirmed
  Pass pass = kModel;

  [[nodiscard]] bool splits() const { return decoding.any(); }
};

// Runs the routed experts of each MoE layer. The GPU computes those that it holds. The rest, the misses, are shared
// between the CPU and the PCIe link, which work at the same time: by TailSplit in short steps, and by PrefillUploader
// in others. DiskTier brings those that RAM lacks. x and `out` are [tokens, hidden], and `picks` is [tokens, picks per
// token], all on the device.
//
// It owns the expert cache, the disk tier, and one staging area on the GPU that the split and the uploader use in turn.
// It borrows the store and the back ends.
class ExpertDispatch {
 public:
  // `device` runs the model, and may be `cpu` itself.
  ExpertDispatch(ExpertStore& store, Backend& device, Backend& cpu, const DispatchOptions& options);

  // GPU memory that it takes beside the cache, if any expert is in RAM.
  static size_t staging_bytes(size_t expert_bytes);

  // These two follow the loading of the experts, in this order. pin_experts() returns the bytes that the system would
  // not pin. If there are any, decode steps that were recorded before it must not be replayed.
  size_t pin_experts(ThreadPool& pool);
  void prepare(ThreadPool& pool);

  // The tuner learns from the time that the step then takes.
  SplitChoice choose(const ExpertStep& step);
  // The choice may be another rank's. A step that had paused goes on from the next_layer() of that time.
  void begin_step(const ExpertStep& step, SplitChoice choice, int first_layer = 0);
  // A layer that wants guesses may get them after the finish() of the layer before, on a branch that starts earlier.
  // They look like its picks, the likeliest first, and must stay until its own finish(). They change no result.
  [[nodiscard]] bool wants_guesses(int layer) const;
  void guess(int layer, const Pick* guesses);
  // After that branch has joined, when the CPU has stopped reading RAM.
  void fetch_guessed();
  [[nodiscard]] bool offloads(int layer) const { return split_ && store_.any_off_gpu(layer); }
  // Gets the CPU and the link going. Whatever is issued before finish() overlaps with their work.
  void start(int layer, Rows x, const Pick* picks);
  // Adds the experts' weighted outputs to `out`. Before that it calls `write_out`, as Backend::add_experts_to() does.
  void finish(int layer, Rows x, const Pick* picks, Rows out, const std::function<void()>& write_out = [] {});
  // After a whole step that splits, best while the GPU is still at its LM head. RAM and the link are idle then.
  void update_cache();
  void end_step();
  // The drafts of that step that were accepted.
  void confirm(std::bitset<kShortStepRows> rows);
  [[nodiscard]] int next_layer() const { return next_layer_; }

  [[nodiscard]] const ExpertTraffic& traffic() const { return traffic_; }
  // How many tokens have picked each expert of a layer, if any of them is off the GPU.
  [[nodiscard]] const std::vector<uint32_t>& pick_totals(int layer) const { return pick_totals_[layer]; }
  // Over thousands of steps, and only from the rows that teach the cache.
  Popularity& popularity() { return popularity_; }
  // Null without one.
  ExpertCache* cache() { return cache_ ? &*cache_ : nullptr; }

 private:
  [[nodiscard]] bool cache_learns() const {
    return cache_ && step_.splits() && step_.pass != ExpertStep::kNoExperts && !options_.deterministic;
  }
  [[nodiscard]] TailSplit::Job job_of(int layer) const;
  void anticipate(const TailSplit::Job& job, std::span<const int> guesses, const std::function<bool()>& stop);
  void count_picks(int layer, std::span<const Pick> picks);
  Rows exchanged(int layer, Rows rows);
  void teach(const TailSplit::Job& job, std::span<const Pick> picks);
  void run_from_disk(Rows x, const Pick* picks, Rows out);
  void run_on_cpu(const ExpertTable& table, Rows x, const Pick* picks, Rows out);

  ExpertStore& store_;
  Backend& device_;
  Backend& cpu_;
  DispatchOptions options_;
  Buffer staging_;
  std::optional<ExpertCache> cache_;
  // Both exist if there is a GPU and any expert is off it.
  std::optional<TailSplit> split_;
  std::optional<PrefillUploader> uploader_;
  Popularity popularity_;
  Buffer disk_memory_;            // taken before the experts pin all that the system allows
  std::optional<DiskTier> disk_;  // once the experts are loaded
  bool is_prepared_ = false;
  size_t unpinned_bytes_ = 0;
  bool any_layer_fetches_ = true;
  std::map<std::pair<ExpertStep::Pass, unsigned>, SplitTuner>
      tuners_;  // by tokens in the step, rounded up to a power of two

  ExpertTraffic traffic_;
  std::vector<std::vector<uint32_t>> pick_totals_;
  std::vector<int> counts_;   // tokens by expert, in the current layer
  std::vector<int> guessed_;  // the host's copy of that layer's guesses
  std::vector<int> guessed_misses_;
  // Of the current step.
  std::vector<std::pair<int, ExpertId>> draft_picks_;  // each with its row
  ExpertStep step_;
  SplitChoice choice_;
  const Pick* guesses_ = nullptr;
  int guessed_layer_ = 0;
  int next_layer_ = 0;
  SplitTuner* tuner_ = nullptr;
  double started_ = 0;
  ExpertTraffic before_;
};

}  // namespace tandem
