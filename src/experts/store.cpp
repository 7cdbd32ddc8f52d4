#include "experts/store.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <numeric>

#include "backend/pinning.h"

namespace tandem {
namespace {

// The first column of each slice, and then the width. No slice is empty.
std::vector<int> slice_starts(const Workers& workers, bool rotates, int width, int unit) {
  const int units = ceil_div(width, unit);
  const int slices = std::clamp(static_cast<int>(workers.size()), 1, units);
  std::vector<double> workers_before{0};
  for (const WorkerGroup& group : workers)
    workers_before.push_back(workers_before.back() + static_cast<double>(group.processors.size()));
  std::vector starts{0};
  for (int slice = 1; slice < slices; ++slice) {
    // Of even slices the wider come first, as the GPU takes neighbours of one width in one launch.
    const int even = slice * (units / slices) + std::min(slice, units % slices);
    const int fair =
        rotates ? even : static_cast<int>(std::lround(units * workers_before[slice] / workers_before[slices]));
    starts.push_back(unit * std::clamp(fair, starts.back() / unit + 1, units - (slices - slice)));
  }
  starts.push_back(width);
  return starts;
}

}  // namespace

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
  const std::vector<int> starts =
      slice_starts(workers_, slice_homes_.rotates(), first.gate.rows, cut_columns(first.down.format));
  const int slices = static_cast<int>(starts.size()) - 1;
  for (int slice = 0; slice < slices; ++slice) {
    const int width = starts[slice + 1] - starts[slice];
    added.shapes.push_back({first.gate.shape(width, 0, hidden), first.up.shape(width, 0, hidden),
                            first.down.shape(hidden, starts[slice], starts[slice + 1])});
    added.expert_bytes += added.shapes.back().bytes();
  }
  added.homes.resize(static_cast<size_t>(added.count()) * slices);
  added.mapped_homes.resize(added.homes.size());
  added.in_ram.resize(added.homes.size());
  added.misses.resize(added.homes.size());
  added.ranked.resize(added.count());
  std::iota(added.ranked.begin(), added.ranked.end(), 0);
  added.residences.resize(added.count(), Residence::kRam);
  added.cached.resize(added.count());
  added.first_entry = entries_;
  entries_ += added.homes.size();
  return layer_count() - 1;
}

size_t ExpertStore::largest_expert_bytes() const {
  size_t largest = 0;
  for (const Layer& layer : layers_) largest = std::max(largest, layer.expert_bytes);
  return largest;
}

size_t ExpertStore::largest_table_entries() const {
  size_t largest = 0;
  for (const Layer& layer : layers_) largest = std::max(largest, layer.homes.size());
  return largest;
}

std::set<Format> ExpertStore::formats() const {
  std::set<Format> formats;
  for (const Layer& layer : layers_) {
    formats.insert({layer.shapes[0].gate.format, layer.shapes[0].up.format, layer.shapes[0].down.format});
  }
  return formats;
}

bool ExpertStore::owns_tensor(const std::string& name) const {
  const bool in_gguf = name.find("_exps.") != std::string::npos;
  return in_gguf ||
         std::ranges::any_of(layers_, [&](const Layer& layer) { return name.starts_with(layer.description.prefix); });
}

std::vector<ExpertId> ExpertStore::gpu_order() const {
  std::vector<ExpertId> order;
  for (int rank = 0; rank < kMaxExperts; ++rank) {
    for (int layer = 0; layer < layer_count(); ++layer) {
      if (rank < layers_[layer].count()) order.push_back({layer, layers_[layer].ranked[rank]});
    }
  }
  return order;
}

void ExpertStore::rank_experts(std::span<const float> popularity) {
  for (int layer = 0; layer < layer_count(); ++layer) {
    std::ranges::stable_sort(layers_[layer].ranked, std::greater{},
                             [&](int expert) { return popularity[ExpertId{layer, expert}.number()]; });
  }
}

// By layer and expert.
std::vector<std::vector<Residence>> ExpertStore::residences_for(ExpertCounts counts) const {
  const std::vector<ExpertId> order = gpu_order();
  std::vector<std::vector<Residence>> residences;
  residences.reserve(layers_.size());
  for (const Layer& layer : layers_) residences.emplace_back(layer.count(), Residence::kRam);
  for (const ExpertId id : std::span(order).first(counts.gpu_only)) residences[id.layer][id.expert] = Residence::kGpu;
  for (const ExpertId id : std::span(order).last(counts.on_disk)) residences[id.layer][id.expert] = Residence::kDisk;
  return residences;
}

void ExpertStore::add_bytes_by_node(ExpertCounts counts, BytesByNode& bytes) const {
  const std::vector<std::vector<Residence>> residences = residences_for(counts);
  for (int index = 0; index < layer_count(); ++index) {
    const Layer& layer = layers_[index];
    for (int expert = 0; expert < layer.count(); ++expert) {
      if (residences[index][expert] != Residence::kRam) continue;
      for (int slice = 0; slice < std::ssize(layer.shapes); ++slice)
        bytes[workers_.at(slice_homes_.of(expert, slice)).node] += layer.shapes[slice].bytes();
    }
  }
}

std::set<std::string> ExpertStore::files() const {
  std::set<std::string> files;
  for (const Layer& layer : layers_) {
    for (const ExpertSource& expert : layer.description.experts)
      files.insert({expert.gate.tensor->file, expert.up.tensor->file, expert.down.tensor->file});
  }
  return files;
}

void ExpertStore::place(Backend* gpu, ExpertCounts counts) {
  gpu_ = gpu;
  const std::vector<std::vector<Residence>> residences = residences_for(counts);
  for (int index = 0; index < layer_count(); ++index) {
    layers_[index].residences = layers_[index].first_residences = residences[index];
    layers_[index].gpu_only = static_cast<int>(std::ranges::count(residences[index], Residence::kGpu));
    for (int group = 0; group < slice_homes_.count(); ++group) allocate_in_ram(layers_[index], group);
  }
  if (gpu != nullptr) allocate_on_gpu();
}

void ExpertStore::allocate_in_ram(Layer& layer, int group) {
  constexpr size_t kPieceAlignment = size_t{64} << 10;  // pinning works on whole pages, which pieces must not share
  const int slices = static_cast<int>(layer.shapes.size());
  RamRegion region{&layer, group};
  std::vector<Piece>& pieces = region.pieces;
  for (int expert = 0; expert < layer.count(); ++expert) {
    for (int slice = 0; slice < slices; ++slice) {
      if (layer.residences[expert] != Residence::kRam || slice_homes_.of(expert, slice) != group) continue;
      const size_t bytes = layer.shapes[slice].bytes();
      if (pieces.empty() || pieces.back().bytes + bytes > kPinnedPieceBytes)
        pieces.push_back({pieces.empty() ? 0 : round_up(region.bytes(), kPieceAlignment)});
      pieces.back().bytes += bytes;
      pieces.back().entries.push_back(expert * slices + slice);
    }
  }
  if (pieces.empty()) return;
  region.memory = allocate_host(region.bytes(), workers_.empty() ? std::nullopt : std::optional(workers_[group].node));
  for (const Piece& piece : pieces) {
    std::byte* next = region.memory.get() + piece.offset;
    for (const size_t entry : piece.entries) {
      layer.homes[entry] = next;
      next += layer.shapes[entry % slices].bytes();
    }
  }
  ram_.push_back(std::move(region));
}

std::vector<NodeRegion> ExpertStore::ram_regions() const {
  std::vector<NodeRegion> regions;
  regions.reserve(ram_.size());
  for (const RamRegion& region : ram_)
    regions.push_back({{region.memory.get(), region.bytes()}, workers_.at(region.group)});
  return regions;
}

void ExpertStore::allocate_on_gpu() {
  size_t bytes = 0;
  for (const Layer& layer : layers_) bytes += layer.gpu_only * layer.expert_bytes;
  gpu_only_memory_ = gpu_->allocate(bytes);
  staged_gpu_table_ = {gpu_->allocate_mapped(entries_ * sizeof(ExpertSlice))};
  gpu_table_ = {gpu_->allocate(entries_ * sizeof(ExpertSlice))};
  staged_ram_table_ = {gpu_->allocate_mapped(entries_ * sizeof(ExpertSlice))};
  ram_table_on_gpu_ = {gpu_->allocate(entries_ * sizeof(ExpertSlice))};
  std::byte* next = gpu_only_memory_.get();
  for (Layer& layer : layers_) {
    for (size_t i = 0; i < layer.homes.size(); ++i) {
      if (layer.residences[i / layer.shapes.size()] != Residence::kGpu) continue;
      const ExpertSlice& shape = layer.shapes[i % layer.shapes.size()];
      layer.homes[i] = next;
      staged_gpu_table_.get()[layer.first_entry + i] = shape.at(next);
      next += shape.bytes();
    }
  }
  changes_ = {{gpu_table_.get(), staged_gpu_table_.get(), entries_ * sizeof(ExpertSlice)}};
  publish();
}

void ExpertStore::add_load_jobs(std::vector<LoadJob>& jobs) {
  for (int layer = 0; layer < layer_count(); ++layer) {
    for (int expert = 0; expert < layers_[layer].count(); ++expert) {
      if (residence({layer, expert}) != Residence::kDisk) jobs.push_back(load_job({layer, expert}));
    }
  }
}

LoadJob ExpertStore::load_job(ExpertId id) {
  return {expert_bytes(id.layer), [this, id](ReadBuffer& buffer) { load(layers_[id.layer], id.expert, buffer); }};
}

void ExpertStore::discard(int layer) {
  std::ranges::fill(layers_[layer].in_ram, ExpertSlice{});
  std::ranges::fill(layers_[layer].misses, ExpertSlice{});
  std::erase_if(ram_, [&](const RamRegion& region) { return region.layer == &layers_[layer]; });
}

void ExpertStore::load(Layer& layer, int expert, ReadBuffer& buffer) {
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
    if (layer.residences[expert] == Residence::kGpu) {
      gpu_->fill(layer.homes[index], shape.bytes(), write);
    } else {
      write(layer.homes[index]);
      layer.in_ram[index] = layer.misses[index] = shape.at(layer.homes[index]);
    }
    start += shape.gate.rows;
  }
}

size_t ExpertStore::pin(ThreadPool& pool) {
  std::vector<std::pair<RamRegion*, Piece*>> pieces;
  for (RamRegion& region : ram_) {
    for (Piece& piece : region.pieces) pieces.emplace_back(&region, &piece);
  }
  // In order, whichever worker runs the task, so that a cap leaves as many whole layers pinned as it can.
  std::atomic<size_t> next = 0;
  std::atomic<bool> refused = false;
  pool.parallel_for(static_cast<int>(pieces.size()), [&](int /*task*/, int /*worker*/) {
    if (refused) return;
    const auto [region, piece] = pieces[next++];
    piece->pin = gpu_->h2d()->pin(region->memory.get() + piece->offset, piece->bytes);
    if (!piece->pin) refused = true;
  });

  size_t unpinned = 0;
  for (const auto& [region, piece] : pieces) {
    Layer& layer = *region->layer;
    if (!piece->pin) {
      layer.pinned = false;
      unpinned += piece->bytes;
      continue;
    }
    const std::byte* start = region->memory.get() + piece->offset;
    for (const size_t entry : piece->entries) {
      layer.mapped_homes[entry] = piece->pin.get() + (layer.homes[entry] - start);
      staged_ram_table_.get()[layer.first_entry + entry] =
          layer.shapes[entry % layer.shapes.size()].at(layer.mapped_homes[entry]);
    }
  }
  changes_.push_back({ram_table_on_gpu_.get(), staged_ram_table_.get(), entries_ * sizeof(ExpertSlice)});
  publish();
  return unpinned;
}

}  // namespace tandem
