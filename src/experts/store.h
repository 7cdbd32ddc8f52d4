#pragma once

#include <deque>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "backend/cpu/slice_homes.h"
#include "base/numa.h"
#include "weights/load_jobs.h"

namespace tandem {

struct ExpertSource {
  MatrixSource gate;
  MatrixSource up;
  MatrixSource down;
};

struct ExpertLayer {
  std::string prefix;  // of all its tensors' names
  std::vector<ExpertSource> experts;
  int picks = 0;
  float swiglu_limit = INFINITY;
};

struct ExpertId {
  int layer;
  int expert;

  // Over all layers, with gaps.
  [[nodiscard]] int number() const { return layer * kMaxExperts + expert; }
  static ExpertId of_number(int number) { return {number / kMaxExperts, number % kMaxExperts}; }
  bool operator==(const ExpertId&) const = default;
};

enum class Residence : uint8_t { kGpu, kRam, kDisk };

// How many experts start on the GPU alone, and how many stay in their files. RAM has the rest.
struct ExpertCounts {
  int gpu_only = 0;
  int on_disk = 0;
};

// Owns one rank's routed experts, and the tables of where each is. An expert is three packed matrices: gate and up,
// [width, hidden], and down, [hidden, width]. It is cut along its width into slices, one for each NUMA node, whose
// outputs add up to the expert's.
//
// An expert resides in RAM. When RAM is short some reside on the GPU, and when both are full the rest stay on disk. A
// layer has a fixed number of places in each, for which its experts can trade. One in RAM may also have a copy in
// ExpertCache. Kernels learn addresses from tables of [experts, slices] alone, so experts can move while a CUDA graph
// stays the same.
class ExpertStore {
 public:
  // Each expert is cut into a slice for each group, as far as its width allows. SliceHomes says on which group's node a
  // slice lies.
  explicit ExpertStore(Workers workers) : workers_(std::move(workers)), slice_homes_(workers_) {}

  // Returns the layer's index here.
  int add_layer(ExpertLayer layer);

  [[nodiscard]] int layer_count() const { return static_cast<int>(layers_.size()); }
  // The layers that are added after this call are a draft head's, and run in passes of their own.
  void end_model() { model_layers_ = layer_count(); }
  [[nodiscard]] int model_layers() const { return model_layers_.value_or(layer_count()); }
  [[nodiscard]] const ExpertLayer& layer(int index) const { return layers_[index].description; }
  [[nodiscard]] size_t expert_bytes(int layer) const { return layers_[layer].expert_bytes; }
  [[nodiscard]] size_t largest_expert_bytes() const;
  [[nodiscard]] size_t largest_table_entries() const;
  [[nodiscard]] std::set<Format> formats() const;
  [[nodiscard]] bool owns_tensor(const std::string& name) const;

  // Every expert, in the order in which they get a place on the GPU, and then in RAM: evenly over the layers, and
  // within one by rank, which is by id unless rank_experts() has been called.
  [[nodiscard]] std::vector<ExpertId> gpu_order() const;
  // Before place(). `popularity` is by the experts' numbers.
  void rank_experts(std::span<const float> popularity);
  // Adds what each node holds.
  void add_bytes_by_node(ExpertCounts counts, BytesByNode& bytes) const;
  // The files that the experts are read from.
  [[nodiscard]] std::set<std::string> files() const;

  // ---- Loading

  // Allocates the places. `gpu` may be null.
  void place(Backend* gpu, ExpertCounts counts);
  // The RAM that place() allocated. It has no pages until it is written.
  [[nodiscard]] std::vector<NodeRegion> ram_regions() const;
  // An expert in RAM appears in the tables once its job has run.
  void add_load_jobs(std::vector<LoadJob>& jobs);
  LoadJob load_job(ExpertId id);
  // Frees a layer's RAM for good. Only without a GPU.
  void discard(int layer);
  // After the jobs, pins the experts in RAM for the GPU, layer by layer until the system refuses. Returns the bytes
  // that are left unpinned. Those experts can still be uploaded, but only by way of a staging buffer.
  size_t pin(ThreadPool& pool);

  // ---- Placement

  [[nodiscard]] bool any_off_gpu(int layer) const { return layers_[layer].gpu_only < layers_[layer].count(); }
  [[nodiscard]] bool any_on_gpu(int layer) const { return layers_[layer].gpu_only > 0; }
  // Whether kernels can read all its experts in RAM. That is assumed until pin() finds otherwise.
  [[nodiscard]] bool is_pinned(int layer) const { return layers_[layer].pinned; }
  [[nodiscard]] Residence residence(ExpertId id) const { return layers_[id.layer].residences[id.expert]; }
  [[nodiscard]] Residence first_residence(ExpertId id) const { return layers_[id.layer].first_residences[id.expert]; }
  [[nodiscard]] bool is_on_gpu(ExpertId id) const {
    return residence(id) == Residence::kGpu || layers_[id.layer].cached[id.expert];
  }
  // Whether this expert is in RAM alone.
  [[nodiscard]] bool misses(ExpertId id) const {
    return layers_[id.layer].misses[id.expert * layers_[id.layer].shapes.size()].present();
  }
  // A layer's experts that are in RAM, those that are in RAM alone, and those that are on the GPU.
  [[nodiscard]] ExpertTable ram_table(int layer) const;
  [[nodiscard]] ExpertTable miss_table(int layer) const;
  [[nodiscard]] ExpertTable gpu_table(int layer) const;
  // The slices of a pinned layer's ram_table(), in GPU memory and with the addresses that kernels use.
  [[nodiscard]] const ExpertSlice* ram_slices_on_gpu(int layer) const;

  // Appends what copies an expert from RAM to `destination`. Outside RAM, its slices lie one after the other.
  void add_copies(ExpertId id, std::byte* destination, std::vector<Copy>& copies) const;
  // Writes an expert's entries of a layer's table, for a copy at `address` or, with null, for none.
  void describe_copy(ExpertId id, const std::byte* address, ExpertSlice* table) const;

  // Only once the CPU has done its part of a step. The GPU learns of changes at publish(), which must come before the
  // next step, and after the last operation of this one that reads the tables.
  void set_cached(ExpertId id, const std::byte* address);
  void publish();

  // ---- Trading places, under the same conditions

  // Experts of a layer may trade only within a class, whose slices belong on the same NUMA nodes.
  [[nodiscard]] int classes() const { return slice_homes_.rotates() ? slice_homes_.count() : 1; }
  [[nodiscard]] int class_of(int expert) const { return expert % classes(); }
  // `rising` is cached, and gives up its RAM. Appends what copies `sinking` there from its place on the GPU.
  void start_trade(ExpertId rising, ExpertId sinking, std::vector<Copy>& downloads);
  // Once those have arrived. Returns that place, to which the caller copies `rising` from the cache.
  std::byte* finish_trade(ExpertId rising, ExpertId sinking);
  // `sinking`, which nothing may be reading, leaves its RAM to an expert from disk, whose bytes are at `packed`.
  void replace_in_ram(ExpertId sinking, ExpertId rising, const std::byte* packed, ThreadPool& pool);

 private:
  struct Layer {
    ExpertLayer description;
    std::vector<ExpertSlice> shapes;  // of an expert's slices
    size_t expert_bytes = 0;
    size_t first_entry = 0;  // in the tables of all layers
    int gpu_only = 0;        // its places there
    bool pinned = true;
    std::vector<int> ranked;  // its experts
    // By expert.
    std::vector<Residence> residences;
    std::vector<Residence> first_residences;
    std::vector<bool> cached;
    // Each [expert, slice].
    std::vector<std::byte*> homes;
    std::vector<const std::byte*> mapped_homes;  // where kernels see those in RAM; null if not pinned
    std::vector<ExpertSlice> in_ram;
    std::vector<ExpertSlice> misses;

    [[nodiscard]] int count() const { return static_cast<int>(description.experts.size()); }
    [[nodiscard]] ExpertTable table(const ExpertSlice* slices) const;
  };
  // Whole slices that are pinned together. No slice lies in two pieces, as one copy cannot span them, and their
  // addresses on the GPU need not be adjacent.
  struct Piece {
    size_t offset = 0;  // in its region
    size_t bytes = 0;
    std::vector<size_t> entries;  // in its layer's tables, until experts trade places
    Buffer pin;
  };
  // The slices of a layer's experts that belong to one group of workers.
  struct RamRegion {
    Layer* layer;
    int group;
    Buffer memory;
    std::vector<Piece> pieces;

    [[nodiscard]] size_t bytes() const { return pieces.back().offset + pieces.back().bytes; }
  };

  [[nodiscard]] std::vector<std::vector<Residence>> residences_for(ExpertCounts counts) const;
  void allocate_in_ram(Layer& layer, int group);
  void describe_ram(ExpertId id);
  void note_change(const Array<ExpertSlice>& staged, const Array<ExpertSlice>& table, ExpertId id);
  void swap_homes(ExpertId one, ExpertId other);
  void allocate_on_gpu();
  void load(Layer& layer, int expert, ReadBuffer& buffer);

  Workers workers_;
  cpu::SliceHomes slice_homes_;
  std::deque<Layer> layers_;
  size_t entries_ = 0;
  Backend* gpu_ = nullptr;
  std::vector<RamRegion> ram_;
  Buffer gpu_only_memory_;
  Array<ExpertSlice> staged_gpu_table_;
  Array<ExpertSlice> gpu_table_;
  Array<ExpertSlice> staged_ram_table_;
  Array<ExpertSlice> ram_table_on_gpu_;
  std::vector<Copy> changes_;  // from the staged tables
  std::optional<int> model_layers_;
};

}  // namespace tandem
