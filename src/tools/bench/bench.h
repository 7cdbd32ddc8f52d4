#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "engine/options.h"

namespace tandem {

struct BenchOptions {
  std::vector<int> prompt_tokens{512};
  int decode_tokens = 128;  // with a trace, any but 0 means its second half
  std::vector<int> batch_sizes{1};
  std::optional<std::filesystem::path> trace;
  double right_guess_share = 0.75;  // under a trace
  std::optional<std::filesystem::path> table_file;
  std::vector<double> acceptance;                    // as in Replay. Without it, nothing is drafted.
  int agent_turns = 0;                               // with any, an agent's conversation is all that is timed
  std::vector<int> agent_tokens{20'000, 2000, 400};  // of its first prompt, and that each turn adds and generates
  int repeats = 3;
  bool json = false;
};

// Measures prefill, decode and the machine's ceilings, and prints them to standard output beside the floor.
// Throws Error if the answers do not check out.
void run_bench(const EngineOptions& engine, const BenchOptions& bench);

}  // namespace tandem
