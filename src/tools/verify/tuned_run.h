#pragma once

#include <span>
#include <string>
#include <vector>

#include "engine/startup/declared_model.h"

namespace tandem {

// What one block gave, a row for each token.
struct BlockRecord {
  std::vector<float> output;
  std::vector<Pick> picks;  // empty without routed experts
};

struct TunedRun {
  std::string hardware;
  int prompt_tokens = 0;        // the rest were decoded one by one
  std::vector<int32_t> tokens;  // the prompt, and the greedy ones that were fed back
  std::vector<BlockRecord> blocks;
  std::vector<Sample> samples;  // after the prompt's last token, and after each that follows
};

inline constexpr int kComparedLogprobs = 8;

// Loads the model as `serve` would, runs it, and lets go of it.
TunedRun run_tuned(const EngineOptions& options, ModelSources sources, std::span<const int32_t> prompt,
                   int decode_tokens);

}  // namespace tandem
