#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/memory_plan.h"
#include "models/registry.h"

namespace tandem {

// A model's config and tensors, of which only headers have been read.
struct ModelSources {
  Config config;  // without the user's overrides, which DeclaredModel applies
  std::unique_ptr<Checkpoint> weights;
  std::unique_ptr<Checkpoint> experts;  // only if they come from elsewhere
};

// An unknown family is refused before its weights are looked at.
Config open_config(const EngineOptions& options);
ModelSources open_model(const EngineOptions& options);

// One rank's part of a model.
struct RankModel {
  std::unique_ptr<ModelParts> parts;
  std::unique_ptr<Model> model;
};

// The step limits and the memory that each rank needs, indexed by rank.
struct Demand {
  std::vector<StepLimits> limits;
  std::vector<MemoryNeeds> needs;
};

// A model whose layers have stated their needs. That allocates nothing and takes no hardware, so `serve` and `plan`
// both start from it.
class DeclaredModel {
 public:
  // `workers` has an entry for each rank. `sources` must outlive this object.
  DeclaredModel(const EngineOptions& options, const ModelSources& sources, std::span<const Workers> workers,
                const ForcedRouting& routing = {});

  // Throws Error if a flag contradicts the checkpoint, or if the files hold tensors that no layer asked for.
  void check(const EngineOptions& options) const;
  // Called when loading ends. Throws Error if a file of weights has changed since its header was read.
  void require_unchanged_files() const;
  // A text that differs for other weights, even under the same path, and for another config.
  [[nodiscard]] std::string identity() const;
  [[nodiscard]] Demand demand(const EngineOptions& options, std::span<const MemoryOnHand> on_hand) const;

  // Rank 0 has a part of every layer, so questions about the whole model go to the first entry.
  [[nodiscard]] const std::vector<RankModel>& by_rank() const { return by_rank_; }
  // Drops the draft head if its memory is better spent on the model. Call it before anything refers to by_rank().
  void weigh_draft_head(const EngineOptions& options, std::span<const MemoryOnHand> on_hand);
  // A sentence for the log and the plan.
  [[nodiscard]] std::string describe_drafts() const;
  [[nodiscard]] const DraftHead* draft_head() const { return by_rank_.front().model->draft_head(); }

  [[nodiscard]] const Config& config() const { return config_; }
  [[nodiscard]] int layers() const { return by_rank_.front().model->layers(); }
  [[nodiscard]] int max_positions() const;
  // Of the n-gram tables, which stay in their files.
  [[nodiscard]] double table_bytes() const;
  // Bytes a second, of the disk that holds the experts, if their files are on this machine.
  [[nodiscard]] std::optional<double> measure_disk_rate() const;
  // The experts' format. The machine's rates are measured in it, since experts do most of the work.
  [[nodiscard]] Format main_format() const;
  // Of all layers and ranks, for `count` tokens of one sequence from `position` on.
  [[nodiscard]] AttentionWork attention_work(int position, int count) const;

 private:
  // Returns the model's config, with what that file says of its head.
  Config open_head_file(const std::filesystem::path& path);
  [[nodiscard]] std::vector<RankModel> declare(const EngineOptions& options, const Config& config,
                                               std::span<const Workers> workers, const ForcedRouting& routing,
                                               bool with_head) const;
  [[nodiscard]] Demand demand_for(int step_tokens, const EngineOptions& options, bool on_gpu) const;

  const ModelSources& sources_;
  Config config_;
  std::unique_ptr<Checkpoint> published_names_;  // the layers' view of a GGUF
  std::unique_ptr<Checkpoint> head_file_;        // --speculative-draft-model-path
  std::unique_ptr<Checkpoint> head_names_;
  std::optional<Config> config_with_head_;
  std::vector<RankModel> by_rank_;
  std::vector<RankModel> without_head_;  // until the head has been weighed
  std::string head_obstacle_;
  int most_drafts_;
};

// A list for messages, such as "FP8, MXFP4".
std::string names_of(const std::set<Format>& formats);

}  // namespace tandem
