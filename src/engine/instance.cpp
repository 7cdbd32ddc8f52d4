#include "engine/instance.h"

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <numeric>

#include "backend/cpu/collectives.h"
#include "backend/gpu.h"
#include "base/error.h"
#include "base/log.h"
#include "checkpoint/dummy.h"
#include "checkpoint/model_files.h"
#include "engine/checkpoint_checks.h"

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

std::string names_of(const std::set<Format>& formats) {
  std::string names;
  for (const Format format : formats) names.append(names.empty() ? "" : ", ").append(name_of(format));
  return names;
}

std::vector<int> first_processors(const std::vector<Workers>& by_rank) {
  std::vector<int> processors(by_rank.size());
  std::ranges::transform(by_rank, processors.begin(), [](const Workers& own) { return own[0].processors[0]; });
  return processors;
}

}  // namespace

void exit_on_fault(const std::string& reason) {
  log::error("The engine cannot go on: {}", reason);
  std::_Exit(EXIT_FAILURE);
}

Instance::Instance(const EngineOptions& options, FatalHandler on_stall, const ForcedRouting& routing)
    : kernels_(cpu::choose_kernels(options.cpu_isa)),
      workers_(
          divide_workers(choose_workers(usable_machine(), options.threads, options.numa_nodes), rank_count(options))),
      team_(first_processors(workers_), [this] { collectives_->abort(); }),
      watchdog_(options.watchdog_seconds, [this, on_stall = std::move(on_stall), limit = options.watchdog_seconds] {
        on_stall(describe_stall(limit));
      }) {
  const Config config = load_model_config(options.model_path);
  declare_model(options, config, routing);
  open_devices(options);
  const std::vector<MemoryPlan> plans = make_plans(options, config.integer("max_position_embeddings", 1, INT_MAX));
  for (size_t rank = 0; rank < ranks_.size(); ++rank) ranks_[rank].allocate(options, plans[rank], collectives_.get());
  if (collectives_) check_collectives();
  if (ranks_.front().gpu() != nullptr) launch_every_kernel();
  load_weights();
}

void Instance::declare_model(const EngineOptions& options, const Config& config, const ForcedRouting& routing) {
  find_family(config);  // an unknown one is refused before its weights are looked at
  const int bits = converted_bits(options);
  checkpoint_ = options.dummy_weights ? make_dummy_checkpoint() : open_weights(options.model_path);
  if (checkpoint_->container() == Container::kConverted) {
    fail("{} holds converted experts; pass it as --kt-weight-path, and the model that it was made from as --model",
         checkpoint_->location());
  }
  if (!options.dummy_weights && options.expert_path && !equivalent(*options.expert_path, options.model_path)) {
    expert_checkpoint_ = open_weights(*options.expert_path);
  }
  const int count = static_cast<int>(workers_.size());
  for (int rank = 0; rank < count; ++rank) {
    auto parts = std::make_unique<ModelParts>(*checkpoint_, expert_checkpoint_ ? *expert_checkpoint_ : *checkpoint_,
                                              workers_[rank], Shard{rank, count});
    parts->forced_routing = routing;
    if (options.dummy_weights) parts->dummy_converted_bits = bits;
    if (options.fp8_cache) parts->state.use_fp8();
    ranks_.emplace_back(workers_[rank], kernels_, config, std::move(parts));
  }
  const Rank& first = ranks_.front();  // it has a part of everything
  check_declared_formats(options, config, first.parts());
  check_leftovers(*checkpoint_, config, first.parts());
  if (options.dummy_weights) log::warning("The weights are random (--load-format dummy), so the output means nothing");
  const int vocabulary = first.model().vocabulary().size();
  info_ = {.architecture = architecture_of(config),
           .model_type = config.text("model_type", ""),
           .vocab_size = vocabulary,
           .eos_token_ids = read_eos_ids(options.model_path, config, vocabulary),
           .ranks = count};
}

void Instance::open_devices(const EngineOptions& options) {
  if (!will_use_gpu(options)) {
    if (options.device == DeviceChoice::kAuto) log::info("No GPU is used: {}", gpu_obstacle().value_or(""));
    if (info_.ranks > 1) collectives_ = make_cpu_collectives(info_.ranks);
    return;
  }
  Devices devices = open_gpus({options.cuda_graphs, options.watchdog_seconds, options.portable_kernels},
                              {info_.ranks, options.transport, options.share_one_gpu});
  collectives_ = std::move(devices.collectives);
  for (int rank = 0; rank < info_.ranks; ++rank) ranks_[rank].use_gpu(std::move(devices.backends[rank]));
}

std::vector<MemoryPlan> Instance::make_plans(const EngineOptions& options, int max_positions) {
  const size_t ram = ranks_.front().cpu().free_bytes();
  const size_t ranks_on_each_gpu = options.share_one_gpu ? ranks_.size() : 1;
  std::vector<MemoryOnHand> on_hand;
  int step_tokens = INT_MAX;
  for (Rank& rank : ranks_) {
    MemoryOnHand& own = on_hand.emplace_back(MemoryOnHand{.ram = ram});
    if (const Backend* gpu = rank.gpu()) {
      own.gpu_free = gpu->free_bytes() / ranks_on_each_gpu;
      own.gpu_total = gpu->total_bytes() / ranks_on_each_gpu;
    }
    step_tokens = std::min(step_tokens, choose_step_tokens(options, own));
  }
  std::vector<MemoryNeeds> needs;
  needs.reserve(ranks_.size());
  for (Rank& rank : ranks_)
    needs.push_back(rank.work_out_needs(step_tokens, options.context_length.value_or(max_positions), max_positions));

  std::vector<MemoryPlan> plans = plan_ranks(options, needs, on_hand);
  plan_ = total_of(plans);
  leader_ = static_cast<int>(std::ranges::max_element(plans, {}, &MemoryPlan::ram_expert_bytes) - plans.begin());
  info_.context_length = plan_.context_length;
  info_.pool_tokens = plan_.pages * kPageTokens;
  info_.slots = plan_.slots;
  info_.step_tokens = step_tokens;
  info_.reuses_prefixes = plan_.prefixes.enabled;
  log_plans(options, needs, plans);
  return plans;
}

void Instance::log_plans(const EngineOptions& options, std::span<const MemoryNeeds> needs,
                         std::span<const MemoryPlan> plans) {
  if (collectives_)
    log::info("{} rank(s), which add up their parts through {}", ranks_.size(), collectives_->description());
  for (size_t index = 0; index < ranks_.size(); ++index) {
    Rank& rank = ranks_[index];
    const MemoryNeeds& need = needs[index];
    const MemoryPlan& plan = plans[index];
    const std::string name = ranks_.size() > 1 ? fmt::format("Rank {}: ", index) : "";
    log::info("{}{} on {}{}; workers: {}", name, info_.architecture, rank.device().description(),
              rank.gpu() != nullptr ? " and " + rank.cpu().description() : "", describe(workers_[index]));
    log::info(
        "{}Dense weights {}, activations {}, attention state {} in {} for {} tokens and {} requests; context length {}",
        name, log::bytes(need.dense_weights), log::bytes(need.activations),
        log::bytes(need.page * plan.pages + need.slot * plan.slots), options.fp8_cache ? "FP8" : "BF16",
        plan.pages * kPageTokens, plan.slots, plan.context_length);
    if (need.experts.empty()) continue;
    const ExpertStore& experts = rank.parts().experts;
    log::info("{}Experts: {} on the GPU ({}; {} of them a cache), {} in RAM ({}), in {} slice(s) each, as {}", name,
              plan.gpu_only_experts + plan.cache_slots, log::bytes(plan.gpu_expert_bytes), plan.cache_slots,
              need.experts.size() - plan.gpu_only_experts, log::bytes(plan.ram_expert_bytes),
              experts.ram_table(0).slice_count, names_of(experts.formats()));
  }
  if (plan_.prefixes.enabled) {
    log::info("Prefix cache: the idle pages, and {} of RAM for {} more tokens", log::bytes(plan_.prefixes.bytes),
              plan_.prefixes.ram_pages * kPageTokens);
  } else if (options.prefix_cache) {
    log::info("No prefix is reused, {}",
              options.deterministic ? "so that results repeat" : "as no RAM is there for snapshots");
  }
}

// Some boards claim peer access between their GPUs, and then lose the data. Exact integers show that at once.
void Instance::check_collectives() {
  constexpr size_t kCount = size_t{1} << 19;
  const size_t ranks = ranks_.size();
  std::vector<Array<float>> on_host;
  std::vector<Array<float>> on_device;
  for (Rank& rank : ranks_) {
    on_host.push_back({rank.device().allocate_shared(kCount * sizeof(float))});
    on_device.push_back({rank.device().allocate(kCount * sizeof(float))});
  }
  watchdog_.watch([&] {
    on_ranks([&](Rank& rank, int index) {
      float* values = on_host[index].get();
      for (size_t i = 0; i < kCount; ++i) values[i] = static_cast<float>(i % 1009 * (index + 1));
      rank.device().run([&] {
        rank.device().copy(on_device[index].get(), values, kCount * sizeof(float));
        collectives_->all_reduce(index, on_device[index].get(), kCount);
        rank.device().copy(values, on_device[index].get(), kCount * sizeof(float));
      });
      const size_t factor = ranks * (ranks + 1) / 2;
      for (size_t i = 0; i < kCount; ++i) {
        if (values[i] == static_cast<float>(i % 1009 * factor)) continue;
        fail("a trial sum through {} came out wrong; set NCCL_P2P_DISABLE=1, or try the other --collectives",
             collectives_->description());
      }
    });
  });
}

// The largest prefill, a short one and a decode step, over weights that are still zeros. It also captures the graph.
void Instance::launch_every_kernel() {
  const std::vector<int32_t> tokens(std::min(info_.step_tokens, plan_.context_length));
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
  Loading loading;
  std::vector<std::vector<LoadJob>> jobs;
  for (Rank& rank : ranks_) loading.add(jobs.emplace_back(rank.load_jobs()));
  on_ranks([&](Rank& rank, int index) { loading.run(rank.pool(), jobs[index]); });
  on_ranks([](Rank& rank, int /*index*/) { rank.dispatch().prepare(rank.pool()); });
}

void Instance::on_ranks(const std::function<void(Rank& rank, int index)>& job) {
  team_.run([&](int index) { job(ranks_[index], index); });
}

// What may wait for every GPU to be idle is done first, before any rank's kernels can be waiting for another's. All
// take one variant, as NCCL wants its graphs captured by every rank together.
std::span<const Sample> Instance::run(const Batch& batch) {
  JointStop stop(batch.unwanted, info_.ranks);
  const int variant =
      is_decoding(batch) ? ranks_[leader_].dispatch().choose_variant(static_cast<int>(batch.segments.size())) : 0;
  watchdog_.watch([&] {
    on_ranks([&](Rank& rank, int /*index*/) {
      if (rank.gpu() != nullptr && plan_.ram_expert_bytes > 0) rank.pool().wake();
      rank.runner().prepare(batch, variant);
    });
    on_ranks([&](Rank& rank, int /*index*/) { rank.runner().run(batch, stop); });
  });
  return ranks_.front().runner().samples(batch);
}

ExpertTotals Instance::expert_totals() {
  ExpertTotals totals;
  for (Rank& rank : ranks_) {
    const ExpertTraffic& traffic = rank.dispatch().traffic();
    const ExpertCache* cache = rank.dispatch().cache();
    const double admissions = cache != nullptr ? static_cast<double>(cache->admissions()) : 0;
    totals.traffic.used_bytes += traffic.used_bytes;
    totals.traffic.missed_bytes += traffic.missed_bytes;
    totals.traffic.cpu_seconds += traffic.cpu_seconds / info_.ranks;
    totals.cpu_bytes += static_cast<double>(rank.cpu().expert_bytes_used());
    totals.admissions += admissions;
    totals.admitted_bytes += admissions * static_cast<double>(rank.parts().experts.largest_expert_bytes());
  }
  return totals;
}

std::string Instance::describe_stall(double limit) const {
  std::string cause = "; lower --chunked-prefill-size or raise --watchdog-timeout";
  std::optional<int> rank = team_.straggler();
  if (!rank && collectives_) rank = collectives_->straggler();
  if (rank) {
    cause = fmt::format(", and rank {} is holding up the others; check its device, or raise --watchdog-timeout", *rank);
  } else if (collectives_ && collectives_->description().starts_with("NCCL")) {
    cause += ", or if NCCL hangs, set NCCL_P2P_DISABLE=1 or pass --collectives host";
  }
  return fmt::format("a step has run for over {} s{}", limit, cause);
}

}  // namespace tandem
