#pragma once

#include <functional>
#include <memory>
#include <string>

#include "engine/generator.h"
#include "engine/options.h"

namespace tandem {

// Whether an engine with these options would use a GPU. Throws if they demand one that is not there.
bool will_use_gpu(const EngineOptions& options);

// Ranks run on the CPU only where that was asked for: a machine that merely lacks GPUs has no use for them.
int rank_count(const EngineOptions& options);

// Called once, from any thread, when the engine cannot go on: a GPU fault, or a step that outlasted the watchdog.
using FatalHandler = std::function<void(const std::string& reason)>;

// Checks the files, plans memory, loads the weights and starts the engine's thread. Throws Error if it cannot.
// Destroying the result fails the open requests and joins that thread.
std::unique_ptr<Generator> start_engine(const EngineOptions& options, FatalHandler on_fatal);

}  // namespace tandem
