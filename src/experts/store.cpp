#include "experts/store.h"

#include <algorithm>
#include <cstring>

namespace tandem {
namespace {

constexpr int kSliceUnit = 128;  // no format's scale spans a cut at a multiple of this

ExpertSlice slice_at(ExpertSlice shape, const std::byte* address) {
  shape.gate.data = address;
  shape.up.data = shape.gate.data + shape.gate.bytes();
  shape.down.data = shape.up.data + shape.up.bytes();
  return shape;
}

}  // namespace

size_t ExpertStore::Layer::expert_bytes() const {
  size_t bytes = 0;
  for (const ExpertSlice& shape : shapes) bytes += shape.bytes();
  return bytes;
}

ExpertTable ExpertStore::Layer::table(const ExpertSlice* slices) const {
  return {slices, shapes.data(), count(), static_cast<int>(shapes.size()), description.picks, description.swiglu_limit};
}

int ExpertStore::add_layer(ExpertLayer layer) {
  const ExpertSource first = layer.experts.front();
  for (const ExpertSource& expert : layer.experts) {
    require_same_format(expert.gate, first.gate);
    require_same_format(expert.up, first.up);
    require_same_format(expert.down, first.down);
  }
  Layer& added = layers_.emplace_back(Layer{std::move(layer)});
  const int hidden = first.gate.columns;
  const int units = ceil_div(first.gate.rows, kSliceUnit);
  const int slices = std::clamp(static_cast<int>(numa_nodes_.size()), 1, units);
  const auto start = [&](int slice) { return std::min(units * slice / slices * kSliceUnit, first.gate.rows); };
  for (int slice = 0; slice < slices; ++slice) {
    const int width = start(slice + 1) - start(slice);
    added.shapes.push_back({Matrix::shaped(first.gate.format, width, hidden),
                            Matrix::shaped(first.up.format, width, hidden),
                            Matrix::shaped(first.down.format, hidden, width)});
  }
  added.addresses.resize(static_cast<size_t>(added.count()) * slices);
  added.in_ram.resize(added.addresses.size());
  return layer_count() - 1;
}

std::set<Format> ExpertStore::formats() const {
  std::set<Format> formats;
  for (const Layer& layer : layers_) {
    formats.insert({layer.shapes[0].gate.format, layer.shapes[0].up.format, layer.shapes[0].down.format});
  }
  return formats;
}

bool ExpertStore::owns_tensor(const std::string& name) const {
  return std::ranges::any_of(layers_, [&](const Layer& layer) { return name.starts_with(layer.description.prefix); });
}

std::vector<int> ExpertStore::layers_in_gpu_order() const {
  std::vector<int> order;
  for (int expert = 0; expert < kMaxExperts; ++expert) {
    for (int layer = 0; layer < layer_count(); ++layer) {
      if (expert < layers_[layer].count()) order.push_back(layer);
    }
  }
  return order;
}

std::vector<size_t> ExpertStore::bytes_in_gpu_order() const {
  std::vector<size_t> bytes;
  for (const int layer : layers_in_gpu_order()) bytes.push_back(layers_[layer].expert_bytes());
  return bytes;
}

void ExpertStore::place(Backend* gpu, int gpu_experts) {
  gpu_ = gpu;
  const std::vector<int> order = layers_in_gpu_order();
  for (int i = 0; i < gpu_experts; ++i) ++layers_[order.at(i)].on_gpu;
  allocate_in_ram();
  if (gpu_experts > 0) allocate_on_gpu();
}

void ExpertStore::allocate_in_ram() {
  for (size_t slice = 0; slice < std::max<size_t>(numa_nodes_.size(), 1); ++slice) {
    size_t bytes = 0;
    for (const Layer& layer : layers_) {
      if (slice < layer.shapes.size()) bytes += (layer.count() - layer.on_gpu) * layer.shapes[slice].bytes();
    }
    const auto node = numa_nodes_.empty() ? std::nullopt : std::optional(numa_nodes_[slice]);
    std::byte* next = memory_.emplace_back(allocate_host(bytes, node)).get();
    for (Layer& layer : layers_) {
      for (int expert = layer.on_gpu; expert < layer.count() && slice < layer.shapes.size(); ++expert) {
        layer.addresses[expert * layer.shapes.size() + slice] = next;
        next += layer.shapes[slice].bytes();
      }
    }
  }
}

void ExpertStore::allocate_on_gpu() {
  size_t bytes = 0;
  size_t entries = 0;
  for (const Layer& layer : layers_) {
    bytes += layer.on_gpu * layer.expert_bytes();
    entries += layer.addresses.size();
  }
  std::byte* next = memory_.emplace_back(gpu_->allocate(bytes)).get();
  std::byte* table = memory_.emplace_back(gpu_->allocate(entries * sizeof(ExpertSlice))).get();
  std::vector<ExpertSlice> slices;
  for (Layer& layer : layers_) {
    const size_t first = slices.size();
    layer.gpu_slices = reinterpret_cast<const ExpertSlice*>(table) + first;
    slices.resize(first + layer.addresses.size());
    for (size_t i = 0; i < layer.on_gpu * layer.shapes.size(); ++i) {
      layer.addresses[i] = next;
      slices[first + i] = slice_at(layer.shapes[i % layer.shapes.size()], next);
      next += slices[first + i].bytes();
    }
  }
  gpu_->fill(table, entries * sizeof(ExpertSlice),
             [&](std::byte* staged) { std::memcpy(staged, slices.data(), entries * sizeof(ExpertSlice)); });
}

void ExpertStore::add_load_jobs(std::vector<LoadJob>& jobs) {
  for (Layer& layer : layers_) {
    for (int expert = 0; expert < layer.count(); ++expert) {
      jobs.push_back({layer.expert_bytes(), [this, &layer, expert](auto& buffer) { load(layer, expert, buffer); }});
    }
  }
}

void ExpertStore::load(Layer& layer, int expert, std::vector<std::byte>& buffer) {
  const ExpertSource& source = layer.description.experts[expert];
  int start = 0;
  for (size_t slice = 0; slice < layer.shapes.size(); ++slice) {
    const ExpertSlice& shape = layer.shapes[slice];
    const size_t index = expert * layer.shapes.size() + slice;
    const auto write = [&](std::byte* destination) {
      read_packed(source.gate, start, 0, shape.gate, buffer, destination);
      read_packed(source.up, start, 0, shape.up, buffer, destination + shape.gate.bytes());
      read_packed(source.down, 0, start, shape.down, buffer, destination + shape.gate.bytes() + shape.up.bytes());
    };
    if (expert < layer.on_gpu) {
      gpu_->fill(layer.addresses[index], shape.bytes(), write);
    } else {
      write(layer.addresses[index]);
      layer.in_ram[index] = slice_at(shape, layer.addresses[index]);
    }
    start += shape.gate.rows;
  }
}

ExpertTable ExpertStore::ram_table(int layer) const { return layers_[layer].table(layers_[layer].in_ram.data()); }

ExpertTable ExpertStore::gpu_table(int layer) const { return layers_[layer].table(layers_[layer].gpu_slices); }

}  // namespace tandem
