#pragma once

#include <map>
#include <optional>

#include "experts/cache.h"
#include "experts/prefill_uploader.h"
#include "experts/tail_split.h"
#include "experts/tail_tuner.h"

namespace tandem {

struct DispatchOptions {
  int cache_slots = 0;
  std::optional<double> pcie_share;  // of the misses; by default live timings decide
  bool deterministic = false;        // nothing depends on timings or on earlier steps
};

// Totals since the start, for layers that have experts in RAM. An expert counts once for each step.
struct ExpertTraffic {
  double used_bytes = 0;
  double missed_bytes = 0;
  double cpu_seconds = 0;
};

// Runs the routed experts of each MoE layer. The GPU computes those that it holds. The rest, the misses, are shared
// between the CPU and the PCIe link, which work at the same time: by TailSplit in decoding, and by PrefillUploader in
// prefill. x and `out` are [tokens, hidden], and `picks` is [tokens, picks per token], all on the device.
//
// It owns the expert cache, and one staging area on the GPU that the split and the uploader use in turn. It borrows the
// store and the back ends.
class ExpertDispatch {
 public:
  static constexpr int kVariants = TailSplit::kTopLevel + 1;

  // `device` runs the model, and may be `cpu` itself.
  ExpertDispatch(ExpertStore& store, Backend& device, Backend& cpu, const DispatchOptions& options);

  // GPU memory that it takes beside the cache, if any expert is in RAM.
  static size_t staging_bytes(size_t expert_bytes);

  // These two follow the loading of the experts, in this order. pin_experts() returns the bytes that the system would
  // not pin. If there are any, decode steps that were recorded before it must not be replayed.
  size_t pin_experts(ThreadPool& pool);
  void prepare();

  // The TailSplit level for a decode step of this many tokens. Each level has its own graph. The tuner learns from the
  // time that the step then takes.
  int choose_variant(int tokens);
  // A `decoding` step may be recorded and replayed. Its variant may be another rank's choice. A step that had
  // paused goes on from the next_layer() of that time.
  void begin_step(int tokens, bool decoding, int variant, int first_layer = 0);
  // Gets the CPU and the link going. Whatever is issued before finish() overlaps with their work.
  void start(int layer, Rows x, const Pick* picks);
  // Adds the experts' weighted outputs to `out`.
  void finish(int layer, Rows x, const Pick* picks, Rows out);
  void end_step();
  [[nodiscard]] int next_layer() const { return next_layer_; }

  [[nodiscard]] const ExpertTraffic& traffic() const { return traffic_; }
  // How many tokens have picked each expert of a layer, if any of them is in RAM.
  [[nodiscard]] const std::vector<uint32_t>& pick_totals(int layer) const { return pick_totals_[layer]; }
  // Null without one.
  ExpertCache* cache() { return cache_ ? &*cache_ : nullptr; }

 private:
  [[nodiscard]] bool cache_learns() const { return cache_ && decoding_ && !options_.deterministic; }
  // The fetch kernel can read only pinned RAM, so in other layers the CPU computes the whole of each miss.
  [[nodiscard]] int level_of(int layer) const { return store_.is_pinned(layer) ? level_ : 0; }
  void count_picks(int layer, std::span<const Pick> picks);
  void run_on_cpu(const ExpertTable& table, Rows x, const Pick* picks, Rows out);

  ExpertStore& store_;
  Backend& device_;
  Backend& cpu_;
  DispatchOptions options_;
  Buffer staging_;
  std::optional<ExpertCache> cache_;
  // Both exist if there is a GPU and any expert is in RAM.
  std::optional<TailSplit> split_;
  std::optional<PrefillUploader> uploader_;
  size_t unpinned_bytes_ = 0;
  bool any_layer_fetches_ = true;
  std::map<int, TailTuner> tuners_;  // by tokens in the step

  ExpertTraffic traffic_;
  std::vector<std::vector<uint32_t>> pick_totals_;
  std::vector<int> counts_;  // tokens by expert, in the current layer
  // Of the current step.
  bool decoding_ = false;
  int next_layer_ = 0;
  int level_ = 0;
  TailTuner* tuner_ = nullptr;
  double started_ = 0;
  double missed_before_ = 0;
};

}  // namespace tandem
