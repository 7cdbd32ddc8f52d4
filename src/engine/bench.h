#pragma once

#include "engine/options.h"

namespace tandem {

struct BenchOptions {
  int prompt_tokens = 512;
  int decode_tokens = 128;
  int repeats = 3;
};

// Measures the machine's ceilings, then prefill and decode, and prints them to standard output beside the floor.
// Throws Error if the answers do not check out.
void run_bench(const EngineOptions& engine, const BenchOptions& bench);

}  // namespace tandem
