#include "engine/startup/declared_model.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "backend/cpu/cpu_backend.h"
#include "backend/gpu_scratch.h"
#include "base/error.h"
#include "checkpoint/dummy.h"
#include "checkpoint/gguf/gguf.h"
#include "checkpoint/model_files.h"
#include "engine/batch.h"
#include "engine/runner/runner.h"
#include "engine/startup/checkpoint_checks.h"
#include "engine/step_size.h"
#include "models/dspark.h"
#include "models/model_config.h"
#include "models/rope_config.h"
#include "tokenizer/token_classes.h"

namespace tandem {
namespace {

StepLimits limits_of(const RankModel& local, int step_tokens, int context_length) {
  const ExpertStore& experts = local.parts->experts;
  StepLimits limits{.tokens = step_tokens,
                    .sampled_rows = kSampledRows,
                    .vocabulary = local.model->vocabulary().size(),
                    .hidden = local.model->vocabulary().lm_head().columns,
                    .widest_input = local.parts->workspace.widest(),
                    .index_entries = local.parts->state.most_entries(context_length)};
  for (int layer = 0; layer < experts.layer_count(); ++layer) {
    limits.picks = std::max(limits.picks, experts.layer(layer).picks);
    limits.expert_width = std::max(limits.expert_width, experts.layer(layer).experts[0].gate.rows);
    limits.expert_slices = std::max(limits.expert_slices, experts.ram_table(layer).slice_count);
  }
  return limits;
}

MemoryNeeds needs_of(const RankModel& local, const StepLimits& limits, bool on_gpu, int max_positions) {
  const ModelParts& parts = *local.parts;
  std::vector<size_t> expert_bytes;
  for (const ExpertId id : parts.experts.gpu_order()) expert_bytes.push_back(parts.experts.expert_bytes(id.layer));
  const size_t scratch = on_gpu ? cuda::scratch_bytes(limits) : cpu_scratch_bytes(limits);
  // Beside a GPU, the CPU has its own scratch memory, and rows that go to it and come back.
  size_t host_buffers =
      on_gpu ? cpu_expert_scratch_bytes(limits) + 2 * sizeof(float) * limits.tokens * limits.hidden : 0;
  for (const NgramTable& table : parts.ngram_tables) host_buffers += table.ram_bytes(limits.tokens);
  return {.dense_weights = parts.weights.bytes(),
          .experts = std::move(expert_bytes),
          .expert_layers = parts.experts.layer_count(),
          .page = parts.state.page_bytes(),
          .slot = parts.state.slot_bytes(),
          .snapshot = parts.state.snapshot_bytes(),
          .activations = parts.workspace.bytes(limits.tokens) + scratch + Runner::device_bytes(parts.workspace, limits),
          .staging = ExpertDispatch::staging_bytes(parts.experts.largest_expert_bytes()),
          .spare_slots = on_gpu ? GpuPool::spare_slots(parts, limits.tokens) : 0,
          .host_buffers = host_buffers,
          .max_positions = max_positions,
          .recurrent = parts.state.is_recurrent()};
}

Config checked(Config config, const EngineOptions& options) {
  find_family(with_overrides(config, options.config_overrides));
  converted_bits(options);
  return config;
}

}  // namespace

Config open_config(const EngineOptions& options) { return checked(read_model_config(options.model_path), options); }

ModelSources open_model(const EngineOptions& options) {
  // A GGUF is opened once, so that its config and its weights come from the same version of the file.
  std::unique_ptr<Gguf> gguf = is_gguf(options.model_path) ? std::make_unique<Gguf>(options.model_path) : nullptr;
  ModelSources sources{gguf ? checked(read_model_config(*gguf), options) : open_config(options)};
  if (options.dummy_weights) {
    sources.weights = make_dummy_checkpoint();
  } else {
    sources.weights = gguf ? std::move(gguf) : open_weights(options.model_path);
  }
  if (!options.dummy_weights && options.expert_path && !equivalent(*options.expert_path, options.model_path)) {
    sources.experts = open_weights(*options.expert_path);
  }
  return sources;
}

DeclaredModel::DeclaredModel(const EngineOptions& options, const ModelSources& sources,
                             std::span<const Workers> workers, const ForcedRouting& routing)
    : sources_(sources),
      config_(with_overrides(sources.config, options.config_overrides)),
      most_drafts_(options.most_drafts()) {
  if (sources.weights->container() == Container::kConverted) {
    fail("{} holds converted experts; pass it as --kt-weight-path, and the model that it was made from as --model",
         sources.weights->location());
  }
  if (sources.weights->container() == Container::kGguf)
    published_names_ = with_published_names(*sources.weights, find_family(config_).gguf);
  const bool wants_head = options.most_drafts() > 0 && options.drafts.head;
  // First, so that the model's own faults are not taken for the head's.
  by_rank_ = declare(options, config_, workers, routing, /*with_head=*/false);
  if (!wants_head) return;
  try {
    config_with_head_ = options.drafts.head_path ? open_head_file(*options.drafts.head_path) : config_;
    std::vector<RankModel> with_head = declare(options, *config_with_head_, workers, routing, /*with_head=*/true);
    if (with_head.front().model->draft_head() != nullptr) {
      without_head_ = std::exchange(by_rank_, std::move(with_head));
    } else if (head_file_) {
      head_obstacle_ = fmt::format("{} holds no MTP or DSpark layers for this model", head_file_->location());
    }
  } catch (const Error& error) {
    head_obstacle_ = error.what();
  }
}

Config DeclaredModel::open_head_file(const std::filesystem::path& path) {
  head_file_ = open_weights(path);
  if (head_file_->container() != sources_.weights->container())
    fail("{} and the model must both be GGUF, or both safetensors", head_file_->location());
  if (const auto* gguf = dynamic_cast<const Gguf*>(head_file_.get())) {
    head_names_ = with_published_names(*head_file_, find_family(config_).gguf);
    return config_.updated(dspark_config_of(*gguf));
  }
  return config_.updated(load_model_config(path).only(
      "dspark_block_size dspark_markov_rank dspark_n_routed_experts dspark_noise_token_id dspark_num_experts_per_tok "
      "dspark_target_layer_ids"));
}

std::vector<RankModel> DeclaredModel::declare(const EngineOptions& options, const Config& config,
                                              std::span<const Workers> workers, const ForcedRouting& routing,
                                              bool with_head) const {
  Checkpoint& dense = published_names_ ? *published_names_ : *sources_.weights;
  Checkpoint& routed = sources_.experts ? *sources_.experts : dense;
  const int ranks = static_cast<int>(workers.size());
  std::vector<RankModel> by_rank;
  for (int rank = 0; rank < ranks; ++rank) {
    auto parts = std::make_unique<ModelParts>(dense, routed, workers[rank], Shard{rank, ranks});
    parts->forced_routing = routing;
    parts->wants_draft_head = with_head;
    parts->draft_checkpoint = head_names_ ? head_names_.get() : head_file_.get();
    parts->read_token_classes = [path = options.tokenizer_path.value_or(options.model_path)] {
      return token_classes(Tokenizer::load(path));
    };
    if (routed.container() == Container::kDummy) parts->dummy_converted_bits = converted_bits(options);
    if (options.fp8_cache) parts->state.use_fp8();
    std::unique_ptr<Model> model = build_model(config, *parts);
    by_rank.push_back({std::move(parts), std::move(model)});
  }
  return by_rank;
}

// A head takes room from the experts, and each of its drafts brings its own misses. That pays only where those are few.
void DeclaredModel::weigh_draft_head(const EngineOptions& options, std::span<const MemoryOnHand> on_hand) {
  constexpr double kLeastContextKept = 0.8;
  constexpr double kLeastGpuShare = 0.35;
  if (draft_head() == nullptr) return;
  const auto gpu_share = [&](const MemoryPlan& plan) {
    const auto experts = static_cast<double>(without_head_.front().parts->experts.gpu_order().size());
    return experts > 0 ? (plan.gpu_only_experts + plan.all_cache_slots()) / experts : 1;
  };
  const auto try_plan = [&]() -> std::optional<MemoryPlan> {
    try {
      return total_of(plan_ranks(options, demand(options, on_hand).needs, on_hand));
    } catch (const Error&) {
      return std::nullopt;
    }
  };
  const std::optional<MemoryPlan> with = try_plan();
  std::swap(by_rank_, without_head_);
  const std::optional<MemoryPlan> without = try_plan();
  if (!with) {
    head_obstacle_ = "it does not fit in memory";
  } else if (!options.drafts.insists_on_head && !options.drafts.always &&
             (with->disk_experts > 0 || (on_hand[0].gpu_free && gpu_share(*with) < kLeastGpuShare) ||
              (without && with->context_length < kLeastContextKept * without->context_length))) {
    head_obstacle_ = "it would cost more than it gains here; --speculative-algorithm NEXTN loads it all the same";
  } else {
    std::swap(by_rank_, without_head_);
  }
  without_head_.clear();
}

std::string DeclaredModel::describe_drafts() const {
  if (most_drafts_ == 0) return "Nothing is drafted";
  return fmt::format(
      "Drafts of up to {} tokens come from {}lookups in each request's own text{}", most_drafts_,
      draft_head() != nullptr ? fmt::format("the model's {} and from ", draft_head()->traits().name) : "",
      head_obstacle_.empty() ? "" : ". The draft head is not loaded: " + head_obstacle_);
}

void DeclaredModel::check(const EngineOptions& options) const {
  check_declared_formats(options, config(), *by_rank_.front().parts);
  check_leftovers(config(), *by_rank_.front().parts, draft_head() != nullptr);
}

void DeclaredModel::require_unchanged_files() const {
  sources_.weights->require_unchanged();
  if (sources_.experts) sources_.experts->require_unchanged();
  if (head_file_) head_file_->require_unchanged();
}

std::string DeclaredModel::identity() const {
  std::string text =
      fmt::format("config {}\nformats {}\n", config_.dump(), names_of(by_rank_.front().parts->experts.formats()));
  for (const Checkpoint* source : {sources_.weights.get(), sources_.experts.get(), head_file_.get()}) {
    if (source == nullptr) continue;
    std::vector<FileVersion> versions = source->file_versions();
    ensure(!versions.empty() || source->container() == Container::kDummy, "real weights name their files");
    std::ranges::sort(versions);
    text += "weights\n";
    for (const FileVersion& version : versions) text += fmt::format("file {}\n", fmt::join(version, " "));
  }
  return text;
}

Demand DeclaredModel::demand(const EngineOptions& options, std::span<const MemoryOnHand> on_hand) const {
  const bool on_gpu = on_hand[0].gpu_free.has_value();
  const auto needs = [&](int step_tokens) { return demand_for(step_tokens, options, on_gpu).needs; };
  return demand_for(choose_step_tokens(options, needs, on_hand), options, on_gpu);
}

Demand DeclaredModel::demand_for(int step_tokens, const EngineOptions& options, bool on_gpu) const {
  Demand demand;
  for (const RankModel& local : by_rank_) {
    demand.limits.push_back(limits_of(local, step_tokens, options.context_length.value_or(max_positions())));
    MemoryNeeds& needs = demand.needs.emplace_back(needs_of(local, demand.limits.back(), on_gpu, max_positions()));
    if (options.prefix_dir)
      needs.host_buffers += 2 * std::max(needs.page, needs.snapshot);  // its reader's and writer's
  }
  return demand;
}

AttentionWork DeclaredModel::attention_work(int position, int count) const {
  AttentionWork work;
  for (const RankModel& local : by_rank_) {
    for (const AttentionCost& cost : local.parts->attention_costs) work += cost.of(position, count);
  }
  return work;
}

double DeclaredModel::table_bytes() const {
  double bytes = 0;
  for (const NgramTable& table : by_rank_.front().parts->ngram_tables) bytes += table.file_bytes();
  return bytes;
}

std::optional<double> DeclaredModel::measure_disk_rate() const {
  const ExpertStore& experts = by_rank_.front().parts->experts;
  if (experts.layer_count() == 0 || (sources_.experts ? sources_.experts : sources_.weights)->file_versions().empty())
    return std::nullopt;
  return tandem::measure_disk_rate(experts.layer(0).experts.front().gate.tensor->file);
}

int DeclaredModel::max_positions() const { return read_max_positions(config_); }

Format DeclaredModel::main_format() const {
  const std::set<Format> formats = by_rank_.front().parts->experts.formats();
  return formats.empty() ? by_rank_.front().model->vocabulary().lm_head().format : *formats.rbegin();
}

std::string names_of(const std::set<Format>& formats) {
  std::string names;
  for (const Format format : formats) names.append(names.empty() ? "" : ", ").append(name_of(format));
  return names;
}

}  // namespace tandem
