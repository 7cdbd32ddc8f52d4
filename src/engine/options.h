#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "backend/gpu.h"

namespace tandem {

enum class DeviceChoice : uint8_t { kAuto, kCpu, kCuda };

struct DraftOptions {
  int most_tokens = kMostTentativeRows - 1;        // in a round; 0 turns drafts off
  bool head = true;                                // or else only lookups draft
  bool insists_on_head = false;                    // it is loaded if it fits at all
  std::optional<std::filesystem::path> head_path;  // a folder or a GGUF file, if the head is not in the model's
  bool always = false;                             // whatever they cost
};

// What the user asked for. An empty value leaves the choice to the planner.
struct EngineOptions {
  std::filesystem::path model_path;                     // a folder, or a GGUF file
  std::optional<std::filesystem::path> tokenizer_path;  // only for a model that has no tokenizer of its own
  std::optional<std::filesystem::path> expert_path;     // --kt-weight-path
  std::optional<std::string> expert_method;             // --kt-method, checked against the files
  std::optional<std::string> quantization;              // checked against the files
  std::string config_overrides;                         // --json-model-override-args: a JSON object, or empty
  bool dummy_weights = false;

  DeviceChoice device = DeviceChoice::kAuto;
  std::string cpu_isa = "auto";  // or reference, avx2, avx512, amx
  std::optional<int> threads;
  std::vector<int> numa_nodes;  // a group of workers, and a slice of each expert, for each entry; by default all

  int ranks = 1;  // --tensor-parallel-size
  GpuTransport transport = GpuTransport::kAuto;
  bool share_one_gpu = false;

  std::optional<int> gpu_experts_per_layer;
  std::optional<double> gpu_experts_ratio;  // overrides the count
  std::optional<double> ram_experts_ratio;  // the rest stay on disk
  std::optional<double> disk_rate;          // bytes a second, in place of a measurement
  std::optional<double> gpu_memory_fraction;
  std::optional<double> pcie_share;  // of the experts that the GPU lacks
  std::optional<int> guess_depth;
  bool cuda_graphs = true;
  bool portable_kernels = false;
  bool deterministic = false;
  std::optional<uint64_t> random_seed;  // of the generator from which unseeded requests draw their seeds
  bool fp8_cache = false;
  DraftOptions drafts;

  std::optional<int> context_length;
  std::optional<int> max_total_tokens;
  std::optional<int> max_running_requests;
  std::optional<int> step_tokens;  // --chunked-prefill-size
  double prefill_slice_seconds = 0.75;
  bool prefix_cache = true;
  std::optional<size_t> prefix_ram_bytes;  // --hicache-size
  std::optional<double> prefix_ram_ratio;  // --hicache-ratio, to the attention state; the size overrides it
  std::optional<std::filesystem::path> prefix_dir;
  uint64_t prefix_disk_bytes = 50'000'000'000;
  double watchdog_seconds = 300;

  // Drafts follow timings, so a deterministic server has none.
  [[nodiscard]] int most_drafts() const { return deterministic ? 0 : drafts.most_tokens; }
};

}  // namespace tandem
