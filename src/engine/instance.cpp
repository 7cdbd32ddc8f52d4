#include "engine/instance.h"

#include <algorithm>
#include <climits>
#include <numeric>

#include "backend/cpu/cpu_backend.h"
#include "backend/gpu.h"
#include "base/error.h"
#include "base/log.h"
#include "base/topology.h"
#include "checkpoint/dummy.h"
#include "checkpoint/model_files.h"
#include "engine/checkpoint_checks.h"
#include "engine/engine.h"

namespace tandem {
namespace {

constexpr int kSampledRows = 64;

std::vector<int32_t> read_eos_ids(const std::filesystem::path& model, const Config& config, int vocabulary) {
  std::vector<int32_t> ids = config.integers("eos_token_id");
  for (const int id : load_generation_config(model).integers("eos_token_id")) {
    if (std::ranges::count(ids, id) == 0) ids.push_back(id);
  }
  std::erase_if(ids, [&](int id) { return id < 0 || id >= vocabulary; });
  return ids;
}

std::string names_of(const std::set<Format>& formats) {
  std::string names;
  for (const Format format : formats) names.append(names.empty() ? "" : ", ").append(name_of(format));
  return names;
}

}  // namespace

Instance::Instance(const EngineOptions& options, ForcedRouting routing)
    : kernels_(cpu::choose_kernels(options.cpu_isa)),
      pool_(choose_workers(usable_processors(), options.threads, options.numa_nodes)),
      cpu_(make_cpu_backend(pool_, kernels_)) {
  const Config config = load_model_config(options.model_path);
  declare_model(options, config, std::move(routing));
  if (will_use_gpu(options))
    gpu_ = make_gpu_backend({options.cuda_graphs, options.watchdog_seconds, options.portable_kernels});
  if (!gpu_ && options.device == DeviceChoice::kAuto) log::info("No GPU is used: {}", gpu_obstacle().value_or(""));
  make_plan(options, config.integer("max_position_embeddings", 1, INT_MAX));
  allocate(options);
  if (gpu_) launch_every_kernel();
  load_weights();
}

void Instance::declare_model(const EngineOptions& options, const Config& config, ForcedRouting routing) {
  const ModelBuilder build = find_family(config);
  const int bits = converted_bits(options);
  checkpoint_ = options.dummy_weights ? make_dummy_checkpoint() : open_weights(options.model_path);
  if (checkpoint_->container() == Container::kConverted) {
    fail("{} holds converted experts; pass it as --kt-weight-path, and the model that it was made from as --model",
         checkpoint_->location());
  }
  if (!options.dummy_weights && options.expert_path && !equivalent(*options.expert_path, options.model_path)) {
    expert_checkpoint_ = open_weights(*options.expert_path);
  }
  parts_ = std::make_unique<ModelParts>(*checkpoint_, expert_checkpoint_ ? *expert_checkpoint_ : *checkpoint_,
                                        options.numa_nodes);
  parts_->forced_routing = std::move(routing);
  if (options.dummy_weights) parts_->dummy_converted_bits = bits;
  if (options.fp8_cache) parts_->state.use_fp8();
  model_ = build(config, *parts_);
  check_declared_formats(options, config, *parts_);
  check_leftovers(*checkpoint_, config, *parts_);
  if (options.dummy_weights) log::warning("The weights are random (--load-format dummy), so the output means nothing");
  info_ = {.architecture = architecture_of(config),
           .model_type = config.text("model_type", ""),
           .vocab_size = model_->head().rows,
           .eos_token_ids = read_eos_ids(options.model_path, config, model_->head().rows)};
}

void Instance::make_plan(const EngineOptions& options, int max_positions) {
  const ExpertStore& experts = parts_->experts;
  MemoryOnHand on_hand{.ram = cpu_->free_bytes()};
  if (gpu_) {
    on_hand.gpu_free = gpu_->free_bytes();
    on_hand.gpu_total = gpu_->total_bytes();
  }
  limits_ = {.tokens = choose_step_tokens(options, on_hand),
             .sampled_rows = kSampledRows,
             .vocabulary = info_.vocab_size,
             .hidden = model_->head().columns,
             .widest_input = parts_->workspace.widest(),
             .index_entries = parts_->state.most_entries(options.context_length.value_or(max_positions))};
  for (int layer = 0; layer < experts.layer_count(); ++layer) {
    limits_.picks = std::max(limits_.picks, experts.layer(layer).picks);
    limits_.expert_width = std::max(limits_.expert_width, experts.layer(layer).experts[0].gate.rows);
  }
  std::vector<size_t> expert_bytes;
  for (const ExpertId id : experts.gpu_order()) expert_bytes.push_back(experts.expert_bytes(id.layer));
  const MemoryNeeds needs{
      .dense_weights = parts_->weights.bytes(),
      .experts = std::move(expert_bytes),
      .expert_layers = experts.layer_count(),
      .page = parts_->state.page_bytes(),
      .slot = parts_->state.slot_bytes(),
      .snapshot = parts_->state.snapshot_bytes(),
      .activations =
          parts_->workspace.bytes(limits_.tokens) + device().scratch_bytes(limits_) + Runner::device_bytes(limits_),
      .staging = ExpertDispatch::staging_bytes(experts.largest_expert_bytes()),
      // The CPU has its own scratch memory, and rows that go to it and come back.
      .host_buffers = gpu_ ? cpu_->scratch_bytes(limits_) + 2 * sizeof(float) * limits_.tokens * limits_.hidden : 0,
      .max_positions = max_positions};
  plan_ = plan_memory(options, needs, on_hand);
  info_.context_length = plan_.context_length;
  info_.pool_tokens = plan_.pages * kPageTokens;
  info_.slots = plan_.slots;
  info_.step_tokens = limits_.tokens;
  info_.reuses_prefixes = plan_.prefixes.enabled;

  log::info("{} on {}{}", info_.architecture, device().description(), gpu_ ? " and " + cpu_->description() : "");
  log::info(
      "Dense weights {}, activations {}, attention state {} in {} for {} tokens and {} requests; context length {}",
      log::bytes(needs.dense_weights), log::bytes(needs.activations),
      log::bytes(needs.page * plan_.pages + needs.slot * plan_.slots), options.fp8_cache ? "FP8" : "BF16",
      plan_.pages * kPageTokens, plan_.slots, plan_.context_length);
  if (plan_.prefixes.enabled) {
    log::info("Prefix cache: the idle pages, and {} of RAM for {} more tokens", log::bytes(plan_.prefixes.bytes),
              plan_.prefixes.ram_pages * kPageTokens);
  } else if (options.prefix_cache) {
    log::info("No prefix is reused, {}",
              options.deterministic ? "so that results repeat" : "as no RAM is there for snapshots");
  }
  if (needs.experts.empty()) return;
  log::info("Experts: {} on the GPU ({}; {} of them a cache), {} in RAM ({}), in {} slice(s) each, as {}",
            plan_.gpu_only_experts + plan_.cache_slots, log::bytes(plan_.gpu_expert_bytes), plan_.cache_slots,
            needs.experts.size() - plan_.gpu_only_experts, log::bytes(plan_.ram_expert_bytes),
            experts.ram_table(0).slice_count, names_of(experts.formats()));
}

void Instance::allocate(const EngineOptions& options) {
  device().reserve(limits_);
  parts_->weights.allocate(device());
  parts_->workspace.allocate(device(), limits_.tokens);
  parts_->state.allocate(device(), plan_.pages, plan_.slots);
  parts_->experts.place(gpu_.get(), plan_.gpu_only_experts);
  dispatch_ = std::make_unique<ExpertDispatch>(
      parts_->experts, device(), *cpu_, DispatchOptions{plan_.cache_slots, options.pcie_share, options.deterministic});
  runner_ = std::make_unique<Runner>(device(), *dispatch_, *model_, parts_->state, limits_, plan_);
}

// The largest prefill, a short one and a decode step, over weights that are still zeros. It also captures the graph.
void Instance::launch_every_kernel() {
  const std::vector<int32_t> tokens(std::min(limits_.tokens, plan_.context_length));
  std::vector<int32_t> pages(ceil_div<int>(tokens.size(), kPageTokens));
  std::iota(pages.begin(), pages.end(), 0);
  // The first also takes a snapshot, if it is long enough.
  const std::vector<SnapshotOrder> snapshots(plan_.prefixes.snapshots > 0 ? 1 : 0, {kPageTokens, 0});
  for (const int count : {static_cast<int>(tokens.size()), std::min<int>(tokens.size(), 2), 1}) {
    run({{{std::span(tokens).first(count), 0, 0, pages,
           std::span(snapshots).first(count > kPageTokens ? snapshots.size() : 0)}},
         {{count - 1}}});
  }
}

void Instance::load_weights() {
  std::vector<LoadJob> jobs;
  parts_->weights.add_load_jobs(device(), jobs);
  parts_->experts.add_load_jobs(jobs);
  run_load_jobs(pool_, jobs);
  dispatch_->prepare(pool_);
}

std::span<const Sample> Instance::run(const Batch& batch) {
  if (gpu_ && plan_.ram_expert_bytes > 0) pool_.wake();
  return runner_->run(batch);
}

}  // namespace tandem
