#pragma once

#include <deque>
#include <set>
#include <string>
#include <vector>

#include "backend/backend.h"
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

// The routed experts, and the table of where each is. Kernels learn addresses and extents from that table alone.
// An expert lives in RAM or on the GPU only. One in RAM may also have a cached copy on the GPU.
class ExpertStore {
 public:
  // Each expert is cut into a slice for each group, as far as its width allows. A slice lies on its group's node, and
  // is as wide as its share of the workers.
  explicit ExpertStore(Workers workers) : workers_(std::move(workers)) {}

  // Returns the layer's index here.
  int add_layer(ExpertLayer layer);

  [[nodiscard]] int layer_count() const { return static_cast<int>(layers_.size()); }
  [[nodiscard]] const ExpertLayer& layer(int index) const { return layers_[index].description; }
  [[nodiscard]] size_t expert_bytes(int layer) const { return layers_[layer].expert_bytes; }
  [[nodiscard]] size_t largest_expert_bytes() const;
  [[nodiscard]] size_t largest_table_entries() const;
  [[nodiscard]] std::set<Format> formats() const;
  [[nodiscard]] bool owns_tensor(const std::string& name) const;

  // Every expert, in the order in which they get a place on the GPU: evenly over the layers, lowest ids first.
  [[nodiscard]] std::vector<ExpertId> gpu_order() const;

  // ---- Loading

  // Allocates for the first `gpu_only` of that order on `gpu`, which may be null, and for the rest in RAM.
  void place(Backend* gpu, int gpu_only);
  // An expert in RAM appears in the tables once its job has run.
  void add_load_jobs(std::vector<LoadJob>& jobs);
  LoadJob load_job(ExpertId id);
  // Frees a layer's RAM for good. Only without a GPU.
  void discard(int layer);
  // After the jobs, lets the GPU read the experts in RAM. Returns false if the system will not pin them.
  bool open_to_gpu(ThreadPool& pool);

  // ---- Placement

  [[nodiscard]] bool any_in_ram(int layer) const { return layers_[layer].gpu_only < layers_[layer].count(); }
  [[nodiscard]] bool any_on_gpu(int layer) const { return layers_[layer].gpu_only > 0; }
  // Whether it is in RAM alone.
  [[nodiscard]] bool misses(ExpertId id) const {
    return layers_[id.layer].misses[id.expert * layers_[id.layer].shapes.size()].present();
  }
  [[nodiscard]] ExpertTable ram_table(int layer) const;
  [[nodiscard]] ExpertTable miss_table(int layer) const;
  [[nodiscard]] ExpertTable gpu_table(int layer) const;
  // The slices of ram_table(), in GPU memory.
  [[nodiscard]] const ExpertSlice* ram_slices_on_gpu(int layer) const;

  // Appends what copies an expert from RAM to `destination`.
  void add_copies(ExpertId id, std::byte* destination, std::vector<Copy>& copies) const;
  // Writes an expert's entries of a layer's table, for a copy at `address` or, with null, for none.
  void describe_copy(ExpertId id, const std::byte* address, ExpertSlice* table) const;

  // Only between steps. The GPU learns of changes at publish(), which must come before the next step.
  void set_cached(ExpertId id, const std::byte* address);
  void publish();

 private:
  struct Layer {
    ExpertLayer description;
    std::vector<ExpertSlice> shapes;  // of an expert's slices
    size_t expert_bytes = 0;
    size_t first_entry = 0;  // in the tables of all layers
    int gpu_only = 0;        // experts below this id
    // Each [expert, slice].
    std::vector<std::byte*> homes;
    std::vector<ExpertSlice> in_ram;
    std::vector<ExpertSlice> misses;

    [[nodiscard]] int count() const { return static_cast<int>(description.experts.size()); }
    [[nodiscard]] ExpertTable table(const ExpertSlice* slices) const;
  };
  // One slice of each of a layer's experts in RAM.
  struct RamRegion {
    Buffer memory;
    size_t bytes;
    const Layer* layer;
    Buffer pin;
  };

  void allocate_in_ram(Layer& layer);
  void allocate_on_gpu();
  void load(Layer& layer, int expert, ReadBuffer& buffer);

  Workers workers_;
  std::deque<Layer> layers_;
  size_t entries_ = 0;
  Backend* gpu_ = nullptr;
  std::vector<RamRegion> ram_;
  Buffer gpu_only_memory_;
  Array<ExpertSlice> staged_gpu_table_;
  Array<ExpertSlice> gpu_table_;
  Array<ExpertSlice> ram_table_on_gpu_;
  size_t first_changed_ = SIZE_MAX;
  size_t end_of_changes_ = 0;
};

}  // namespace tandem
