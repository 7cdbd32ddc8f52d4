#include "layers/workspace.h"

#include <algorithm>

namespace tandem {

Activation Workspace::declare(const std::string& name, int width) {
  Region& region = regions_[name];
  region.stride = std::max(region.stride, round_up(width, 16));
  return {region, width};
}

Activation Workspace::declare_carried(const std::string& name, int width) {
  regions_[name].carried = true;
  return declare(name, width);
}

Activation Workspace::declare_short(const std::string& name, int width) {
  regions_[name].most_rows = kShortStepRows;
  return declare(name, width);
}

std::vector<Rows> Workspace::carried(int tokens) const {
  std::vector<Rows> all;
  for (const auto& [name, region] : regions_) {
    if (region.carried) all.push_back({region.data, tokens, region.stride, region.stride});
  }
  return all;
}

std::vector<Rows> Workspace::rows(int first, int end) const {
  std::vector<Rows> all;
  for (const auto& [name, region] : regions_) {
    if (first >= end || end > region.most_rows) continue;
    float* data = region.data != nullptr ? region.data + static_cast<size_t>(first) * region.stride : nullptr;
    all.push_back({data, end - first, region.stride, region.stride});
  }
  return all;
}

int Workspace::widest() const {
  int widest = 0;
  for (const auto& [name, region] : regions_) widest = std::max(widest, region.stride);
  return widest;
}

size_t Workspace::bytes(int tokens) const {
  size_t floats = 0;
  for (const auto& [name, region] : regions_)
    floats += static_cast<size_t>(region.stride) * std::min(tokens, region.most_rows);
  return floats * sizeof(float);
}

void Workspace::allocate(Backend& backend, int tokens) {
  memory_ = backend.allocate(bytes(tokens));
  auto* next = reinterpret_cast<float*>(memory_.get());
  for (auto& [name, region] : regions_) {
    region.data = next;
    next += static_cast<size_t>(region.stride) * std::min(tokens, region.most_rows);
  }
}

}  // namespace tandem
