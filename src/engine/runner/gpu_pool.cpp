#include "engine/runner/gpu_pool.h"

#include <algorithm>
#include <utility>

namespace tandem {
namespace {

std::vector<std::span<std::byte>> as_bytes(std::span<const Rows> memory) {
  std::vector<std::span<std::byte>> parts;
  parts.reserve(memory.size());
  for (const Rows rows : memory)
    parts.push_back(std::as_writable_bytes(std::span(rows.data, static_cast<size_t>(rows.count) * rows.stride)));
  return parts;
}

}  // namespace

// Packed experts are aligned like any allocation.
std::vector<std::span<std::byte>> GpuPool::cache_memory(const ModelParts& parts, const MemoryPlan& plan,
                                                        int step_tokens) {
  std::vector<std::span<std::byte>> memory{
      {parts.state.page(plan.own_pages()), plan.cache_slots * parts.experts.largest_expert_bytes()}};
  for (const std::span<std::byte> part : as_bytes(parts.workspace.rows(kSharedStepTokens, step_tokens)))
    memory.push_back(
        part.subspan(std::min(part.size(), -reinterpret_cast<uintptr_t>(part.data()) % Layout::kAlignment)));
  return memory;
}

int GpuPool::spare_slots(const ModelParts& parts, int step_tokens) {
  size_t slots = 0;
  if (parts.experts.layer_count() == 0) return 0;
  for (const Rows rows : parts.workspace.rows(kSharedStepTokens, step_tokens)) {
    const size_t bytes = sizeof(float) * rows.count * rows.stride;
    slots += (bytes - std::min(bytes, Layout::kAlignment)) / parts.experts.largest_expert_bytes();
  }
  return static_cast<int>(slots);
}

GpuPool::GpuPool(Backend& backend, const ModelParts& parts, const MemoryPlan& plan, int step_tokens, ExpertCache* cache)
    : backend_(backend),
      parts_(parts),
      cache_(cache),
      own_pages_(plan.own_pages()),
      lent_rows_(plan.spare_slots > 0 ? step_tokens : 0),
      is_claimed_(plan.pages) {}

Rows GpuPool::page(int index) const {
  const auto floats = static_cast<int>(parts_.state.page_bytes() / sizeof(float));
  return {reinterpret_cast<float*>(parts_.state.page(index)), 1, floats, floats};
}

// An expert's bytes could be NaNs, which would spoil even a product with zero.
void GpuPool::withdraw(std::span<const Rows> memory) {
  if (memory.empty()) return;
  cache_->withdraw(as_bytes(memory));
  backend_.run([&] {
    for (const Rows rows : memory) backend_.clear(rows);
  });
}

void GpuPool::claim(const Batch& batch) {
  if (cache_ == nullptr) return;
  int rows = 0;
  std::vector<int32_t> pages;
  for (const Segment& segment : batch.segments) {
    const int count = static_cast<int>(segment.tokens.size());
    rows += count;
    const int end = std::min<int>(ceil_div(segment.position + count, kPageTokens), segment.pages.size());
    for (int page = segment.position / kPageTokens; page < end; ++page) pages.push_back(segment.pages[page]);
  }
  claim_pages(batch.moves, pages);
  if (lent_rows_ == 0 || batch.kind != PassKind::kModel) return;
  if (rows <= kSharedStepTokens && !batch.long_step_follows) release_activations();
  if (rows <= claimed_rows_) return;
  rows = std::min(round_up(rows, kSharedStepTokens), lent_rows_);  // to the end of any kernel's last tile
  const std::vector<Rows> more = parts_.workspace.rows(std::exchange(claimed_rows_, rows), rows);
  withdraw(more);
  claimed_activations_.insert(claimed_activations_.end(), more.begin(), more.end());
}

void GpuPool::claim_pages(std::span<const StateMove> moves, std::span<const int32_t> pages) {
  std::vector<Rows> memory;
  const auto take = [&](int index) {
    if (index < own_pages_ || is_claimed_[index]) return;
    is_claimed_[index] = true;
    memory.push_back(page(index));
  };
  for (const StateMove& move : moves) {
    if (move.kind == StateMove::kPageFromRam) take(move.to);
  }
  std::ranges::for_each(pages, take);
  withdraw(memory);
}

void GpuPool::release_pages(const std::vector<bool>& held) {
  std::vector<Rows> memory;
  for (size_t index = own_pages_; index < is_claimed_.size(); ++index) {
    if (!is_claimed_[index] || (index < held.size() && held[index])) continue;
    is_claimed_[index] = false;
    memory.push_back(page(static_cast<int>(index)));
  }
  if (!memory.empty()) cache_->restore(as_bytes(memory));
}

void GpuPool::release_activations() {
  claimed_rows_ = kSharedStepTokens;
  if (!claimed_activations_.empty()) cache_->restore(as_bytes(std::exchange(claimed_activations_, {})));
}

}  // namespace tandem
