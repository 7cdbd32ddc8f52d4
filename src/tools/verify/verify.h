#pragma once

#include <optional>
#include <span>
#include <string>

#include "engine/options.h"

namespace tandem {

struct VerifyOptions {
  int prompt_tokens = 64;
  int decode_tokens = 8;
  std::optional<std::string> planted_fault;  // the start of tensors' names
  uint64_t fault_bytes = UINT64_MAX;         // at the start of each of those tensors
  bool json = false;
};

// Holds the tuned path against the plain reference, block by block, and prints the outcome. `text` is repeated or cut
// to make the prompt. Returns whether they agree.
bool run_verify(EngineOptions engine, const VerifyOptions& options, std::span<const int32_t> text);

}  // namespace tandem
