#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/options.h"
#include "kv_cache/prefix_plan.h"

namespace tandem {

// What a coding agent needs. When no context is asked for, the plan makes sure of this much.
inline constexpr int kAgentContext = 65536;

inline constexpr size_t kGpuHeadroom = size_t{1} << 30;  // graphs, kernels' code, and rounding by the allocator
inline constexpr size_t kRamHeadroom = size_t{512} << 20;

// What a model takes, in bytes.
struct MemoryNeeds {
  size_t dense_weights = 0;
  std::vector<size_t> experts;  // each one, in the order in which they go to the GPU
  int expert_layers = 0;
  size_t page = 0;
  size_t slot = 0;
  size_t snapshot = 0;     // 0 if pages are all that a sequence needs to resume
  size_t activations = 0;  // on the device that runs the model
  size_t staging = 0;      // on the GPU, if any expert is off it
  int spare_slots = 0;     // for cached experts, in the activations that only long steps use
  size_t host_buffers = 0;
  int max_positions = 0;
  bool recurrent = false;
};

struct MemoryOnHand {
  size_t ram = 0;
  std::optional<size_t> gpu_free;
  size_t gpu_total = 0;
};

struct MemoryPlan {
  int gpu_only_experts = 0;
  int cache_slots = 0;
  size_t gpu_expert_bytes = 0;  // both kinds
  int spare_slots = 0;          // that the cache has too, between long steps
  size_t ram_expert_bytes = 0;
  size_t ram_bytes = 0;  // those, and all else that is in RAM
  int disk_experts = 0;
  size_t disk_expert_bytes = 0;
  int disk_slots = 0;  // in RAM, for experts on their way from disk
  int slots = 0;
  int pages = 0;
  int borrowed_pages = 0;  // the last of those, whose memory is the expert cache's until they are used
  int usual_pages = 0;     // that the prefix cache may fill without asking; see PrefixCache::trim()
  int context_length = 0;
  PrefixPlan prefixes;
  int experts_turned_away = 0;  // that a flag asked for on the GPU

  [[nodiscard]] bool has_experts_off_gpu() const { return ram_expert_bytes + disk_expert_bytes > 0; }
  // Whether some experts have a better place than others.
  [[nodiscard]] bool chooses_experts() const {
    return disk_expert_bytes > 0 || (ram_expert_bytes > 0 && gpu_expert_bytes > 0);
  }
  [[nodiscard]] int all_cache_slots() const { return cache_slots + spare_slots; }
  [[nodiscard]] int own_pages() const { return pages - borrowed_pages; }
};

// Throws, with the bytes needed and available, if the model cannot fit.
MemoryPlan plan_memory(const EngineOptions& options, const MemoryNeeds& needs, const MemoryOnHand& on_hand);

// The same for each rank. They divide the RAM, all of which each entry of `on_hand` names, and get the same pages.
std::vector<MemoryPlan> plan_ranks(const EngineOptions& options, std::span<const MemoryNeeds> needs,
                                   std::span<const MemoryOnHand> on_hand);
MemoryPlan total_of(std::span<const MemoryPlan> plans);

// The prefix cache's spans that --hicache-ratio asks for. As in SGLang, --hicache-size overrides it unless that is 0.
std::optional<size_t> spans_by_ratio(const EngineOptions& options, size_t pages, int span_pages);

}  // namespace tandem
