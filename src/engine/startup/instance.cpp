#include "engine/startup/instance.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <numeric>

#include "backend/gpu.h"
#include "backend/pinning.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/numa.h"
#include "checkpoint/model_files.h"
#include "engine/startup/floor.h"

namespace tandem {
namespace {

std::vector<int32_t> read_eos_ids(const std::filesystem::path& model, const Config& config, int vocabulary) {
  std::vector<int32_t> ids = config.integers("eos_token_id");
  for (const int id : load_generation_config(model).integers("eos_token_id")) {
    if (std::ranges::count(ids, id) == 0) ids.push_back(id);
  }
  std::erase_if(ids, [&](int id) { return id < 0 || id >= vocabulary; });
  return ids;
}

}  // namespace

void exit_on_fault(const std::string& reason) {
  log::error("The engine cannot go on: {}", reason);
  std::_Exit(EXIT_FAILURE);
}

Instance::Instance(const EngineOptions& options, ModelSources sources, FatalHandler on_stall,
                   const ForcedRouting& routing, const Recollection& recollect)
    : hardware_(options),
      sources_(std::move(sources)),
      model_(options, sources_, hardware_.workers(), routing),
      watchdog_(options.watchdog_seconds, [this, on_stall = std::move(on_stall), limit = options.watchdog_seconds] {
        on_stall(describe_stall(limit));
      }) {
  model_.check(options);
  if (options.dummy_weights) log::warning("The weights are random (--load-format dummy), so the output means nothing");
  hardware_.connect(options);
  if (!hardware_.has_gpus() && options.device == DeviceChoice::kAuto)
    log::info("No GPU is used: {}", gpu_obstacle().value_or(""));
  allocate(options, recollect);
  if (hardware_.has_gpus()) launch_every_kernel();
  if (numa_node_count() > 1) place_experts_on_nodes();
  load_weights();
  if (hardware_.has_gpus()) pin_experts();
  on_ranks([](Rank& rank, int /*index*/) {
    rank.runner().gpu_pool().release_pages({});
    rank.runner().gpu_pool().release_activations();
    rank.dispatch().prepare(rank.pool());
  });
}

void Instance::allocate(const EngineOptions& options, const Recollection& recollect) {
  const std::vector<MemoryOnHand> on_hand = hardware_.memory_on_hand();
  model_.weigh_draft_head(options, on_hand);
  log::info("{}", model_.describe_drafts());
  const Demand demand = model_.demand(options, on_hand);
  const std::vector<MemoryPlan> plans = plan_ranks(options, demand.needs, on_hand);
  plan_ = total_of(plans);
  memory_ = itemize_memory(demand.needs, plans, hardware_.has_gpus());
  leader_ = static_cast<int>(
      std::ranges::max_element(plans, {},
                               [](const MemoryPlan& own) { return own.ram_expert_bytes + own.disk_expert_bytes; }) -
      plans.begin());
  const StepLimits& limits = demand.limits.front();
  info_ = {.architecture = architecture_of(model_.config()),
           .model_type = model_.config().text("model_type", ""),
           .vocab_size = limits.vocabulary,
           .context_length = plan_.context_length,
           .eos_token_ids = read_eos_ids(options.model_path, model_.config(), limits.vocabulary),
           .pool_tokens = plan_.pages * kPageTokens,
           .slots = plan_.slots,
           .step_tokens = limits.tokens,
           .ranks = static_cast<int>(plans.size())};
  for (const std::string& line : lowered_limits(options, plan_, limits.tokens)) log::warning("{}", line);
  log_plans(options, demand.needs, plans);
  if (plan_.disk_expert_bytes > 0) {
    disk_rate_ = options.disk_rate ? *options.disk_rate : model_.measure_disk_rate().value();
    log::warning("{}", describe_disk_tier(model_, plan_, *disk_rate_));
  }
  if (const auto bytes = static_cast<size_t>(model_.table_bytes()); bytes > 0)
    log::info("N-gram tables: {} stay in their files, which are read for every token", log::bytes(bytes));
  const std::vector<float> scores = recollect && plan_.chooses_experts() ? recollect(model_) : std::vector<float>();
  if (!scores.empty()) log::info("The experts that were popular last time get the best places");
  std::span<const float> rest = scores;
  for (size_t rank = 0; rank < plans.size(); ++rank) {
    const size_t count = rest.empty() ? 0 : size_t{kMaxExperts} * model_.by_rank()[rank].parts->experts.layer_count();
    ranks_.emplace_back(hardware_.stations()[rank], model_.by_rank()[rank], demand.limits[rank], plans[rank], options,
                        hardware_.collectives(), rest.first(count));
    rest = rest.subspan(count);
  }
  allocate_prefix_stores();
  info_.reuses_prefixes = plan_.prefixes.enabled;
  if (plan_.prefixes.enabled) {
    log::info("Prefix cache: the idle pages, and {} of RAM for {} more tokens", log::bytes(plan_.prefixes.bytes),
              plan_.prefixes.ram_pages * kPageTokens);
  } else if (options.prefix_cache) {
    log::info("No prefix is reused, {}",
              options.deterministic ? "so that results repeat" : "as no RAM is there for snapshots");
  }
}

// The prefix stores and the experts take pinned RAM until the system refuses. Holding this meanwhile leaves some for
// what cannot do without: staging buffers, grammars' masks and the driver itself.
Buffer Instance::hold_spare_pinned_ram() {
  return allocate_mapped_up_to(ranks_.front().device(), (size_t{96} + 32 * ranks_.size()) << 20).memory;
}

// After everything that a step needs, as they alone can shrink.
void Instance::allocate_prefix_stores() {
  if (plan_.prefixes.ram_pages == 0) return;
  std::vector<PrefixStore*> stores;
  stores.reserve(ranks_.size());
  for (Rank& rank : ranks_) stores.push_back(&rank.runner().prefixes());
  const Buffer spare = hold_spare_pinned_ram();
  const PrefixPlan granted = PrefixStore::allocate(stores, plan_.prefixes);
  if (granted.ram_pages == plan_.prefixes.ram_pages) return;
  log::warning("The prefix cache gets {} of RAM and not {}, as the system pins no more. {}", log::bytes(granted.bytes),
               log::bytes(plan_.prefixes.bytes), pinning_remedy());
  plan_.ram_bytes -= plan_.prefixes.bytes - granted.bytes;
  plan_.prefixes = granted;
  std::ranges::find(memory_, std::string_view("prefix_cache"), &MemoryItem::name)->ram = granted.bytes;
}

void Instance::log_plans(const EngineOptions& options, std::span<const MemoryNeeds> needs,
                         std::span<const MemoryPlan> plans) {
  if (const Collectives* collectives = hardware_.collectives())
    log::info("{} rank(s), which add up their parts through {}", plans.size(), collectives->description());
  for (size_t index = 0; index < plans.size(); ++index) {
    const Station& station = hardware_.stations()[index];
    const MemoryNeeds& need = needs[index];
    const MemoryPlan& plan = plans[index];
    const std::string name = plans.size() > 1 ? fmt::format("Rank {}: ", index) : "";
    log::info("{}{} on {}{}; workers: {}", name, info_.architecture, station.device().description(),
              station.gpu ? " and " + station.cpu->description() : "", describe(hardware_.workers()[index]));
    log::info(
        "{}Dense weights {}, activations {}, attention state {} in {} for {} tokens and {} requests; context length {}",
        name, log::bytes(need.dense_weights), log::bytes(need.activations),
        log::bytes(need.page * plan.own_pages() + need.slot * plan.slots), options.fp8_cache ? "FP8" : "BF16",
        plan.pages * kPageTokens, plan.slots, plan.context_length);
    if (need.experts.empty()) continue;
    if (plan.borrowed_pages > 0) {
      log::info("{}Beyond {} tokens, attention state takes its room from the expert cache, {} for every 1,000", name,
                plan.own_pages() * kPageTokens, log::bytes(need.page * 1000 / kPageTokens));
    }
    if (plan.spare_slots > 0) log::info("{}Between long prompts, the cache has {} more slots", name, plan.spare_slots);
    if (const int fitting = plan.gpu_only_experts + plan.cache_slots; plan.experts_turned_away > 0)
      log::warning("{} experts were asked for on the GPU, but only {} fit", fitting + plan.experts_turned_away,
                   fitting);
    const ExpertStore& experts = model_.by_rank()[index].parts->experts;
    log::info("{}Experts: {} on the GPU ({}; {} of them a cache), {} in RAM ({}), in {} slice(s) each, as {}", name,
              plan.gpu_only_experts + plan.cache_slots, log::bytes(plan.gpu_expert_bytes), plan.cache_slots,
              need.experts.size() - plan.gpu_only_experts - plan.disk_experts, log::bytes(plan.ram_expert_bytes),
              experts.ram_table(0).slice_count, names_of(experts.formats()));
  }
}

// The largest prefill, a short one and a decode step, over weights that are still zeros. It also captures the graph.
void Instance::launch_every_kernel() {
  const std::vector<int32_t> tokens(std::min(info_.step_tokens, plan_.context_length));
  std::vector<int32_t> pages(ceil_div<int>(tokens.size(), kPageTokens));
  std::iota(pages.begin(), pages.end(), 0);
  // The first also takes a snapshot, if it is long enough.
  const std::vector<SnapshotOrder> snapshots(plan_.prefixes.snapshots > 0 ? 1 : 0, {kPageTokens, 0});
  for (const int count : {static_cast<int>(tokens.size()), std::min<int>(tokens.size(), 9), 1}) {
    run({{{std::span(tokens).first(count), 0, 0, pages,
           std::span(snapshots).first(count > kPageTokens ? snapshots.size() : 0)}},
         {{count - 1}}});
  }
  const DraftHead* head = model_.draft_head();
  if (head == nullptr) return;
  const auto run_head = [&](PassKind kind, size_t rows, size_t draws) {
    run({.segments = {{std::span(tokens).first(rows), 0, 0, pages}},
         .draws = std::vector<Draw>(draws),
         .kind = kind,
         .source_rows = std::vector<int32_t>(rows)});
  };
  const size_t block = head->traits().block;
  if (block > tokens.size()) return;
  if (block > 0) {
    run_head(PassKind::kBlock, block, 0);
  } else {
    run_head(PassKind::kMtpFromLatestPass, tokens.size(), 0);
  }
  run_head(block > 0 ? PassKind::kMarkov : PassKind::kMtpFromParked, 1, 1);
}

// A load job writes all of an expert's slices from one worker, so the pages must be on their nodes before it runs.
// Taking them before any weight is read also keeps the loader's own page cache from filling a node first.
void Instance::place_experts_on_nodes() {
  std::vector<NodeRegion> regions;
  std::set<std::string> files;
  for (const Rank& rank : ranks_) {
    std::ranges::move(rank.parts().experts.ram_regions(), std::back_inserter(regions));
    files.merge(rank.parts().experts.files());
  }
  if (regions.empty()) return;
  const BytesByNode bytes = bytes_by_node(regions);
  make_room_on_nodes(bytes, files);
  touch_first(regions);
  const std::optional<double> misplaced = misplaced_share(regions);
  if (misplaced > kTolerableMisplacedShare) {
    log::warning("{:.0f}% of the experts' RAM landed on another NUMA node than its workers', which slows decoding. {}",
                 100 * *misplaced, placement_remedy(may_bind_memory()));
  } else {
    log::info("Experts by NUMA node: {}{}", describe(bytes), misplaced ? "" : " (the system does not confirm it)");
  }
}

void Instance::load_weights() {
  Loading loading;
  std::vector<std::vector<LoadJob>> jobs;
  for (Rank& rank : ranks_) loading.add(jobs.emplace_back(rank.load_jobs()));
  on_ranks([&](Rank& rank, int index) { loading.run(rank.pool(), jobs[index]); });
  for (Rank& rank : ranks_) rank.device().release_fill_buffers();
  model_.require_unchanged_files();
}

void Instance::pin_experts() {
  if (!plan_.has_experts_off_gpu()) return;
  const Buffer spare = hold_spare_pinned_ram();
  std::atomic<size_t> unpinned = 0;
  on_ranks([&](Rank& rank, int /*index*/) { unpinned += rank.dispatch().pin_experts(rank.pool()); });
  if (unpinned == 0) return;
  log::warning(
      "The system refuses to pin {} of the experts' {} of RAM. Those reach the GPU through a staging buffer, which is "
      "slower. {}",
      log::bytes(unpinned), log::bytes(plan_.ram_expert_bytes), pinning_remedy());
  for (Rank& rank : ranks_) rank.runner().record_anew();
}

void Instance::on_ranks(const std::function<void(Rank& rank, int index)>& job) {
  hardware_.on_ranks([&](int index) { job(ranks_[index], index); });
}

// What may wait for every GPU to be idle is done first, before any rank's kernels can be waiting for another's. All
// take one choice, as NCCL wants its graphs captured by every rank together.
std::span<const Sample> Instance::run(const Batch& batch) {
  Stops stops(batch, info_.ranks);
  const SplitChoice choice = ranks_[leader_].dispatch().choose(StepShape(batch).experts);
  watchdog_.watch([&] {
    on_ranks([&](Rank& rank, int /*index*/) {
      if (rank.gpu() != nullptr && plan_.has_experts_off_gpu()) rank.pool().wake();
      rank.runner().prepare(batch, choice);
    });
    const double start = monotonic_seconds();
    on_ranks([&](Rank& rank, int /*index*/) { rank.runner().run(batch, stops); });
    latest_step_seconds_ = monotonic_seconds() - start;
  });
  return ranks_.front().runner().samples(batch);
}

std::span<const Sample> Instance::draw(const Batch& batch) {
  Runner& runner = ranks_.front().runner();
  watchdog_.watch([&] { runner.draw(batch); });
  return runner.samples(batch);
}

const Sample& Instance::redraw(const Batch& batch, int draw) {
  const Sample* sample = nullptr;
  watchdog_.watch([&] { sample = &ranks_.front().runner().redraw(batch, draw); });
  return *sample;
}

ExpertTotals Instance::expert_totals() {
  ExpertTotals totals;
  for (Rank& rank : ranks_) {
    const ExpertTraffic& traffic = rank.dispatch().traffic();
    const ExpertCache* cache = rank.dispatch().cache();
    const double admissions = cache != nullptr ? static_cast<double>(cache->admissions()) : 0;
    totals.traffic.add(traffic, 1);
    totals.cpu_bytes += static_cast<double>(rank.cpu().expert_bytes_used());
    totals.admissions += admissions;
    totals.cached_bytes += cache != nullptr ? static_cast<double>(cache->bytes()) : 0;
    totals.admitted_bytes += admissions * static_cast<double>(rank.parts().experts.largest_expert_bytes());
  }
  totals.traffic.cpu_seconds /= info_.ranks;
  totals.traffic.disk_seconds /= info_.ranks;
  return totals;
}

std::string Instance::describe_stall(double limit) const {
  std::string cause = "; lower --chunked-prefill-size or raise --watchdog-timeout";
  const Collectives* collectives = hardware_.collectives();
  if (const std::optional<int> rank = hardware_.straggler()) {
    cause = fmt::format(", and rank {} is holding up the others; check its device, or raise --watchdog-timeout", *rank);
  } else if (collectives != nullptr && collectives->description().starts_with("NCCL")) {
    cause += ", or if NCCL hangs, set NCCL_P2P_DISABLE=1 or pass --collectives host";
  }
  return fmt::format("a step has run for over {} s{}", limit, cause);
}

}  // namespace tandem
