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

// One copy of each routed expert, and the table of where it is. Kernels learn addresses and extents from that table
// alone. An expert is either in RAM or on the GPU.
class ExpertStore {
 public:
  // Each expert is cut into a slice for each entry of `numa_nodes`, as far as its width allows.
  explicit ExpertStore(std::vector<int> numa_nodes) : numa_nodes_(std::move(numa_nodes)) {}

  // Returns the layer's index here.
  int add_layer(ExpertLayer layer);

  [[nodiscard]] int layer_count() const { return static_cast<int>(layers_.size()); }
  [[nodiscard]] const ExpertLayer& layer(int index) const { return layers_[index].description; }
  [[nodiscard]] std::set<Format> formats() const;
  [[nodiscard]] bool owns_tensor(const std::string& name) const;

  // The size of every expert, in the order in which they get a place on the GPU: evenly over the layers, lowest ids
  // first.
  [[nodiscard]] std::vector<size_t> bytes_in_gpu_order() const;

  // Allocates for the first `gpu_experts` of that order on `gpu`, which may be null, and for the rest in RAM.
  void place(Backend* gpu, int gpu_experts);
  // An expert in RAM appears in its table once its job has run.
  void add_load_jobs(std::vector<LoadJob>& jobs);

  [[nodiscard]] bool any_in_ram(int layer) const { return layers_[layer].on_gpu < layers_[layer].count(); }
  [[nodiscard]] bool any_on_gpu(int layer) const { return layers_[layer].on_gpu > 0; }
  [[nodiscard]] ExpertTable ram_table(int layer) const;
  [[nodiscard]] ExpertTable gpu_table(int layer) const;

 private:
  struct Layer {
    ExpertLayer description;
    std::vector<ExpertSlice> shapes;          // of an expert's slices
    int on_gpu = 0;                           // experts below this id
    std::vector<std::byte*> addresses;        // [expert, slice], wherever it is
    std::vector<ExpertSlice> in_ram;          // [expert, slice]
    const ExpertSlice* gpu_slices = nullptr;  // [expert, slice], in GPU memory

    [[nodiscard]] int count() const { return static_cast<int>(description.experts.size()); }
    [[nodiscard]] size_t expert_bytes() const;
    [[nodiscard]] ExpertTable table(const ExpertSlice* slices) const;
  };

  [[nodiscard]] std::vector<int> layers_in_gpu_order() const;
  void allocate_in_ram();
  void allocate_on_gpu();
  void load(Layer& layer, int expert, std::vector<std::byte>& buffer);

  std::vector<int> numa_nodes_;
  std::deque<Layer> layers_;
  Backend* gpu_ = nullptr;
  std::vector<Buffer> memory_;
};

}  // namespace tandem
