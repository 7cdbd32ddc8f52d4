#include "tools/plan/changes.h"

#include <fmt/format.h>

#include <cmath>
#include <map>
#include <set>
#include <utility>

#include "base/error.h"
#include "checkpoint/dummy.h"

namespace tandem {
namespace {

constexpr double kLeastGain = 1.05;
constexpr double kGibibyte = 1 << 30;

// Drops a flag from the options, and notes its name if it was given.
class DroppedFlags {
 public:
  explicit DroppedFlags(EngineOptions options) : options_(std::move(options)) {}

  template <class T>
  DroppedFlags& drop(std::optional<T> EngineOptions::* flag, const char* name) {
    if (std::exchange(options_.*flag, std::nullopt)) names_.push_back(name);
    return *this;
  }
  DroppedFlags& drop_expert_counts() {
    return drop(&EngineOptions::gpu_experts_per_layer, "--kt-num-gpu-experts")
        .drop(&EngineOptions::gpu_experts_ratio, "--kt-gpu-experts-ratio");
  }
  DroppedFlags& drop_gpu_caps() {
    return drop_expert_counts().drop(&EngineOptions::gpu_memory_fraction, "--mem-fraction-static");
  }

  [[nodiscard]] const EngineOptions& options() const { return options_; }
  // Empty if the user gave none of the dropped flags.
  [[nodiscard]] std::string action() const {
    return names_.empty() ? "" : fmt::format("Leave out {}", fmt::join(names_, " and "));
  }

 private:
  EngineOptions options_;
  std::vector<const char*> names_;
};

MachineFigures with_free_ram(MachineFigures machine, double bytes) {
  machine.ram.value = bytes;
  return machine;
}

MachineFigures with_gpu_memory(MachineFigures machine, double bytes) {
  if (std::optional<GpuFigures>& gpu = machine.gpu) {
    for (size_t& free : gpu->free_bytes) free += static_cast<size_t>(bytes - gpu->memory.value);
    gpu->memory.value = bytes;
  }
  return machine;
}

// Plans the model again under other flags, weights and hardware, and keeps the best change of each kind.
class Search {
 public:
  Search(const EngineOptions& options, ModelSources& sources, const MachineFigures& machine,
         const Forecaster& forecaster, const Forecast& now)
      : options_(options), sources_(sources), machine_(machine), forecaster_(forecaster), now_(now) {
    int threads = 0;
    for (const WorkerGroup& group : forecaster.workers()) threads += static_cast<int>(group.processors.size());
    if (options_.threads) options_.threads = threads;  // so that a warning about too many comes once
  }

  std::vector<Change> run() {
    try_placement_flags();
    try_smaller_limits();
    try_smaller_experts();
    if (!now_.suits_agents) {
      find_enough_memory();
    } else {
      try_faster_hardware();
    }
    std::vector<Change> changes;
    changes.reserve(best_.size());
    for (auto& [kind, change] : best_) changes.push_back(std::move(change));
    return changes;
  }

 private:
  // Candidates come in order of what they cost the user, so a later one wins only if it is clearly better.
  void consider(Change change) {
    if (!change.forecast.suits_agents) return;
    const auto rival = best_.find(change.kind);
    const Forecast& to_beat = rival != best_.end() ? rival->second.forecast : now_;
    if (!to_beat.suits_agents || change.forecast.request_seconds * kLeastGain < to_beat.request_seconds)
      best_.insert_or_assign(change.kind, std::move(change));
  }

  void try_options(std::string action, const EngineOptions& options, Change::Kind kind = Change::kFlags) {
    if (action.empty() || !tried_.insert(action).second) return;
    try {
      consider({kind, std::move(action), Forecaster(options, sources_, machine_).on(machine_)});
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the model cannot be built that way
    }
  }
  void try_dropping(const DroppedFlags& dropped) { try_options(dropped.action(), dropped.options()); }

  void try_placement_flags() {
    try_dropping(DroppedFlags(options_).drop_expert_counts());
    try_dropping(DroppedFlags(options_).drop_gpu_caps());
    try_dropping(DroppedFlags(options_).drop(&EngineOptions::step_tokens, "--chunked-prefill-size"));
    try_dropping(DroppedFlags(options_).drop_gpu_caps().drop(&EngineOptions::step_tokens, "--chunked-prefill-size"));
    try_dropping(DroppedFlags(options_).drop(&EngineOptions::threads, "--kt-cpuinfer"));
    try_dropping(DroppedFlags(options_).drop(&EngineOptions::ram_experts_ratio, "--ram-experts-ratio"));
    if (machine_.gpu && machine_.gpu->count > options_.ranks) {
      EngineOptions wider = options_;
      wider.ranks = machine_.gpu->count;
      try_options(fmt::format("Use every GPU, with --tp {}", wider.ranks), wider);
    }
  }

  void try_smaller_limits() {
    if (now_.refusal) {
      try_dropping(DroppedFlags(options_)
                       .drop(&EngineOptions::prefix_ram_bytes, "--hicache-size")
                       .drop(&EngineOptions::prefix_ram_ratio, "--hicache-ratio"));
    }
    EngineOptions halved = options_;
    halved.fp8_cache = true;
    if (!options_.fp8_cache) try_options("Halve the attention state with --kv-cache-dtype fp8_e4m3", halved);
    if (now_.suits_agents || best_.contains(Change::kFlags)) return;

    DroppedFlags unsized(options_);
    unsized.drop_gpu_caps()
        .drop(&EngineOptions::context_length, "--context-length")
        .drop(&EngineOptions::max_total_tokens, "--max-total-tokens")
        .drop(&EngineOptions::prefix_ram_bytes, "--hicache-size")
        .drop(&EngineOptions::prefix_ram_ratio, "--hicache-ratio");
    try_dropping(unsized);
    if (best_.contains(Change::kFlags)) return;
    EngineOptions least = unsized.options();
    least.max_running_requests = 1;
    least.step_tokens = 256;
    try_options(fmt::format("{} --max-running-requests 1 --chunked-prefill-size 256",
                            unsized.action().empty() ? "Pass" : unsized.action() + ", and pass"),
                least);
  }

  void try_smaller_experts() {
    constexpr double kWorthShrinking = 0.75;  // bytes a weight
    const ExpertStore& store = forecaster_.model().by_rank().front().parts->experts;
    if (store.layer_count() == 0) return;
    const Matrix gate = store.layer(0).experts[0].gate.shape();
    if (static_cast<double>(gate.bytes()) < kWorthShrinking * gate.rows * gate.columns) return;
    EngineOptions smaller = options_;
    smaller.expert_method = "AMXINT4";
    std::unique_ptr<Checkpoint> own = std::exchange(sources_.experts, make_dummy_checkpoint());
    try_options("Give --kt-weight-path 4-bit experts (a Q4_K GGUF, or AMXINT4), which costs some accuracy", smaller,
                Change::kWeights);
    sources_.experts = std::move(own);
  }

  void try_machine(std::string action, const MachineFigures& machine) {
    consider({Change::kHardware, std::move(action), forecaster_.on(machine)});
  }

  void try_faster_hardware() {
    if (now_.plan.disk_expert_bytes > 0 && !options_.ram_experts_ratio) return try_ram_for_every_expert();
    MachineFigures wider = machine_;
    wider.ram_read.value *= 2;
    wider.both_pipes *= 2;
    try_machine("Double the RAM's bandwidth, by filling every memory channel or with a second socket", wider);
    if (machine_.gpu) {
      try_machine("Double the GPU's memory", with_gpu_memory(machine_, 2 * machine_.gpu->memory.value));
    } else if (options_.device != DeviceChoice::kCpu && forecaster_.model().by_rank().size() == 1) {
      MachineFigures with_gpu = machine_;
      with_gpu.gpu = describe_gpu({.gpu_memory = 24 * kGibibyte}, options_);
      try_machine("Add an NVIDIA GPU of 24 GB", with_gpu);
    }
  }

  void try_ram_for_every_expert() {
    const auto with_ram = [&](double bytes) { return with_free_ram(machine_, bytes); };
    if (const std::optional<double> ram = least_fitting(machine_.ram.value, with_ram))
      try_machine(fmt::format("Have {:.0f} GiB of RAM free, which leaves nothing on disk", *ram / kGibibyte),
                  with_ram(*ram));
  }

  // The least whole number of GiB, above `from`, with which the model fits in memory with an agent's context.
  std::optional<double> least_fitting(double from, const std::function<MachineFigures(double)>& machine_with) const {
    int too_few = static_cast<int>(from / kGibibyte);
    int enough = too_few + (1 << 14);
    const auto fits = [&](int gibibytes) {
      const Forecast forecast = forecaster_.on(machine_with(gibibytes * kGibibyte));
      return forecast.suits_agents && (forecast.plan.disk_expert_bytes == 0 || options_.ram_experts_ratio);
    };
    if (!fits(enough)) return std::nullopt;
    while (enough - too_few > 1) {
      const int middle = (too_few + enough) / 2;
      (fits(middle) ? enough : too_few) = middle;
    }
    return enough * kGibibyte;
  }

  // More RAM if that is enough, and else a larger GPU, with the RAM that is then still needed.
  void find_enough_memory() {
    constexpr double kAmpleRam = kGibibyte * (1 << 14);
    MachineFigures enough = machine_;
    const auto with_ram = [&](double bytes) { return with_free_ram(enough, bytes); };
    std::vector<std::string> needs;
    if (machine_.gpu && !forecaster_.on(with_ram(kAmpleRam)).suits_agents) {
      const auto with_gpu = [&](double bytes) { return with_gpu_memory(with_ram(kAmpleRam), bytes); };
      const std::optional<double> gpu = least_fitting(machine_.gpu->memory.value, with_gpu);
      if (!gpu) return;
      enough = with_gpu_memory(machine_, *gpu);
      needs.push_back(fmt::format("{:.0f} GiB on each GPU", *gpu / kGibibyte));
    }
    if (!forecaster_.on(enough).suits_agents) {
      const std::optional<double> ram = least_fitting(machine_.ram.value, with_ram);
      if (!ram) return;
      enough = with_ram(*ram);
      needs.push_back(fmt::format("{:.0f} GiB of RAM free", *ram / kGibibyte));
    }
    try_machine(fmt::format("Have {}", fmt::join(needs, " and ")), enough);
  }

  EngineOptions options_;
  ModelSources& sources_;
  const MachineFigures& machine_;
  const Forecaster& forecaster_;
  const Forecast& now_;
  std::set<std::string> tried_;  // candidates coincide where some of their flags were not given
  std::map<Change::Kind, Change> best_;
};

}  // namespace

std::vector<Change> find_changes(const EngineOptions& options, ModelSources& sources, const MachineFigures& machine,
                                 const Forecaster& forecaster, const Forecast& now) {
  return Search(options, sources, machine, forecaster, now).run();
}

}  // namespace tandem
