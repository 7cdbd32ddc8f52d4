#pragma once

// What the live view shows. Counts are totals since the start, so that a reader can take any interval.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace tandem {

// Bytes of all ranks together.
struct MemoryItem {
  const char* name;
  size_t ram = 0;
  size_t gpu = 0;
};

struct StepTotals {
  int64_t steps = 0;
  int64_t tokens = 0;
  double seconds = 0;
  double cpu_expert_seconds = 0;  // of those
  double between_seconds = 0;     // before each step: scheduling, grammars and handing tokens over
  double expert_bytes = 0;
  double missed_bytes = 0;  // of those, which were not on a GPU
  double cpu_bytes = 0;     // of the missed; the rest crossed PCIe
  double guesses = 0;       // of picks
  double right_guesses = 0;
  std::optional<double> floor_seconds;  // once the machine has been measured
};

struct LayerActivity {
  std::vector<uint32_t> picks;  // by expert. They wrap around, and stay 0 in a layer that never leaves the GPU
  std::vector<bool> on_gpu;
};

struct Activity {
  std::string cpu;
  std::optional<std::string> gpu;
  std::vector<MemoryItem> memory;  // as planned
  StepTotals decode;
  StepTotals prefill;                 // steps that hold any part of a prompt
  std::vector<LayerActivity> layers;  // those with routed experts
};

}  // namespace tandem
