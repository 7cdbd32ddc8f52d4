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
};

// Owns one rank's routed experts, and the tables of where each is. An expert is three packed matrices: gate and up,
// [width, hidden], and down, [hidden, width]. It is cut along its width into slices, one for each NUMA node, whose
// outputs add up to the expert's.
//
// An expert lives in RAM, or on the GPU only when RAM is short. One in RAM may also have a copy in ExpertCache. Kernels
// learn addresses from tables of [experts, slices] alone, so experts can move while a CUDA graph stays the same.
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

  // Every expert, in the order in which they get a place on the GPU: evenly over the layers, lowest ids first.
  [[nodiscard]] std::vector<ExpertId> gpu_order() const;
  // Adds what each node holds when the first `gpu_only` of that order are not in RAM.
  void add_bytes_by_node(int gpu_only, BytesByNode& bytes) const;
  // The files that the experts are read from.
  [[nodiscard]] std::set<std::string> files() const;

  // ---- Loading

  // Allocates for the first `gpu_only` of that order on `gpu`, which may be null, and for the rest in RAM.
  void place(Backend* gpu, int gpu_only);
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

  [[nodiscard]] bool any_in_ram(int layer) const { return layers_[layer].gpu_only < layers_[layer].count(); }
  [[nodiscard]] bool any_on_gpu(int layer) const { return layers_[layer].gpu_only > 0; }
  // Whether kernels can read all its experts in RAM. That is assumed until pin() finds otherwise.
  [[nodiscard]] bool is_pinned(int layer) const { return layers_[layer].pinned; }
  // Whether the GPU lacks this expert.
  [[nodiscard]] bool misses(ExpertId id) const {
    return layers_[id.layer].misses[id.expert * layers_[id.layer].shapes.size()].present();
  }
  // A layer's experts that are in RAM, those that are in RAM alone, and those that are on the GPU.
  [[nodiscard]] ExpertTable ram_table(int layer) const;
  [[nodiscard]] ExpertTable miss_table(int layer) const;
  [[nodiscard]] ExpertTable gpu_table(int layer) const;
  // The slices of a pinned layer's ram_table(), in GPU memory and with the addresses that kernels use.
  [[nodiscard]] const ExpertSlice* ram_slices_on_gpu(int layer) const;

  // Appends what copies an expert from RAM to `destination`.
  void add_copies(ExpertId id, std::byte* destination, std::vector<Copy>& copies) const;
  // Writes an expert's entries of a layer's table, for a copy at `address` or, with null, for none.
  void describe_copy(ExpertId id, const std::byte* address, ExpertSlice* table) const;

  // Only once the CPU has done its part of a step. The GPU learns of changes at publish(), which must come before the
  // next step, and after the last operation of this one that reads the tables.
  void set_cached(ExpertId id, const std::byte* address);
  void publish();

 private:
  struct Layer {
    ExpertLayer description;
    std::vector<ExpertSlice> shapes;  // of an expert's slices
    size_t expert_bytes = 0;
    size_t first_entry = 0;  // in the tables of all layers
    int gpu_only = 0;        // experts below this id
    bool pinned = true;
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
    std::vector<size_t> entries;  // in its layer's tables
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

  [[nodiscard]] std::vector<int> count_gpu_only(int total) const;
  void allocate_in_ram(Layer& layer, int group);
  void write_ram_table_on_gpu();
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
  Array<ExpertSlice> ram_table_on_gpu_;
  std::vector<Copy> changes_;  // from the staged table
  std::optional<int> model_layers_;
};

}  // namespace tandem
