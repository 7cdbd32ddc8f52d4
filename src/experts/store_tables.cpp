// ExpertStore's tables, and the moves that change them.

#include <algorithm>

#include "base/error.h"
#include "experts/store.h"

namespace tandem {

ExpertTable ExpertStore::ram_table(int layer) const { return layers_[layer].table(layers_[layer].in_ram.data()); }

ExpertTable ExpertStore::miss_table(int layer) const { return layers_[layer].table(layers_[layer].misses.data()); }

ExpertTable ExpertStore::gpu_table(int layer) const {
  return layers_[layer].table(gpu_table_.get() + layers_[layer].first_entry);
}

const ExpertSlice* ExpertStore::ram_slices_on_gpu(int layer) const {
  return ram_table_on_gpu_.get() + layers_[layer].first_entry;
}

void ExpertStore::add_copies(ExpertId id, std::byte* destination, std::vector<Copy>& copies) const {
  const Layer& layer = layers_[id.layer];
  for (size_t slice = 0; slice < layer.shapes.size(); ++slice) {
    const size_t entry = id.expert * layer.shapes.size() + slice;
    copies.push_back(
        {destination, layer.homes[entry], layer.shapes[slice].bytes(), layer.mapped_homes[entry] != nullptr});
    destination += copies.back().bytes;
  }
}

void ExpertStore::describe_copy(ExpertId id, const std::byte* address, ExpertSlice* table) const {
  const std::vector<ExpertSlice>& shapes = layers_[id.layer].shapes;
  size_t offset = 0;
  for (size_t slice = 0; slice < shapes.size(); ++slice) {
    table[id.expert * shapes.size() + slice] = address != nullptr ? shapes[slice].at(address + offset) : ExpertSlice{};
    offset += shapes[slice].bytes();
  }
}

void ExpertStore::note_change(const Array<ExpertSlice>& staged, const Array<ExpertSlice>& table, ExpertId id) {
  const Layer& layer = layers_[id.layer];
  const size_t entry = layer.first_entry + id.expert * layer.shapes.size();
  changes_.push_back({table.get() + entry, staged.get() + entry, layer.shapes.size() * sizeof(ExpertSlice)});
}

void ExpertStore::set_cached(ExpertId id, const std::byte* address) {
  Layer& layer = layers_[id.layer];
  const size_t first = id.expert * layer.shapes.size();
  layer.cached[id.expert] = address != nullptr;
  for (size_t i = first; i < first + layer.shapes.size(); ++i)
    layer.misses[i] = address != nullptr ? ExpertSlice{} : layer.in_ram[i];
  describe_copy(id, address, staged_gpu_table_.get() + layer.first_entry);
  note_change(staged_gpu_table_, gpu_table_, id);
}

// For an expert that has entered or left RAM, and so has no copy in the cache.
void ExpertStore::describe_ram(ExpertId id) {
  Layer& layer = layers_[id.layer];
  for (size_t slice = 0; slice < layer.shapes.size(); ++slice) {
    const size_t entry = id.expert * layer.shapes.size() + slice;
    const auto at = [&](const std::byte* address) {
      return residence(id) == Residence::kRam && address != nullptr ? layer.shapes[slice].at(address) : ExpertSlice{};
    };
    layer.in_ram[entry] = layer.misses[entry] = at(layer.homes[entry]);
    if (gpu_ != nullptr) staged_ram_table_.get()[layer.first_entry + entry] = at(layer.mapped_homes[entry]);
  }
  if (gpu_ != nullptr) note_change(staged_ram_table_, ram_table_on_gpu_, id);
}

void ExpertStore::swap_homes(ExpertId one, ExpertId other) {
  ensure(one.layer == other.layer && class_of(one.expert) == class_of(other.expert), "experts that trade are alike");
  Layer& layer = layers_[one.layer];
  const size_t slices = layer.shapes.size();
  for (size_t slice = 0; slice < slices; ++slice) {
    std::swap(layer.homes[one.expert * slices + slice], layer.homes[other.expert * slices + slice]);
    std::swap(layer.mapped_homes[one.expert * slices + slice], layer.mapped_homes[other.expert * slices + slice]);
  }
}

void ExpertStore::start_trade(ExpertId rising, ExpertId sinking, std::vector<Copy>& downloads) {
  Layer& layer = layers_[rising.layer];
  ensure(layer.cached[rising.expert] && residence(sinking) == Residence::kGpu, "experts that trade are on the GPU");
  const size_t slices = layer.shapes.size();
  for (size_t slice = 0; slice < slices; ++slice) {
    downloads.push_back({layer.homes[rising.expert * slices + slice], layer.homes[sinking.expert * slices + slice],
                         layer.shapes[slice].bytes()});
  }
  layer.residences[rising.expert] = Residence::kGpu;
  layer.cached[rising.expert] = false;
  describe_ram(rising);
}

std::byte* ExpertStore::finish_trade(ExpertId rising, ExpertId sinking) {
  Layer& layer = layers_[rising.layer];
  swap_homes(rising, sinking);
  layer.residences[sinking.expert] = Residence::kRam;
  describe_ram(sinking);
  set_cached(sinking, nullptr);
  std::byte* place = layer.homes[rising.expert * layer.shapes.size()];
  describe_copy(rising, place, staged_gpu_table_.get() + layer.first_entry);
  note_change(staged_gpu_table_, gpu_table_, rising);
  return place;
}

void ExpertStore::replace_in_ram(ExpertId sinking, ExpertId rising, const std::byte* packed, ThreadPool& pool) {
  ensure(misses(sinking) && residence(rising) == Residence::kDisk, "only an expert in RAM alone makes room there");
  Layer& layer = layers_[rising.layer];
  swap_homes(rising, sinking);
  std::swap(layer.residences[rising.expert], layer.residences[sinking.expert]);
  for (size_t slice = 0; slice < layer.shapes.size(); ++slice) {
    std::byte* home = layer.homes[rising.expert * layer.shapes.size() + slice];
    const size_t bytes = layer.shapes[slice].bytes();
    pool.parallel_for(pool.size(), [&](int part, int /*worker*/) {
      const size_t first = bytes * part / pool.size();
      std::copy(packed + first, packed + bytes * (part + 1) / pool.size(), home + first);
    });
    packed += bytes;
  }
  describe_ram(sinking);
  describe_ram(rising);
}

void ExpertStore::publish() {
  if (changes_.empty()) return;
  gpu_->copy_words(changes_);
  changes_.clear();
}

}  // namespace tandem
