#pragma once

#include <cstddef>
#include <functional>
#include <string>

namespace tandem {

struct WorkLimits {
  int processor_seconds = 0;
  size_t memory_bytes = 0;
  size_t result_bytes = 0;
};

// Runs work on a client's input in a copy of this process, where it can be stopped and cannot crash the server. The
// work must not log, take a lock of another thread's, or touch memory from allocate_host().
// Throws BadRequest with the message of the work's exception, or with `too_much` if it crashed or passed a limit.
std::string run_isolated(const std::function<std::string()>& work, const WorkLimits& limits,
                         const std::string& too_much);

}  // namespace tandem
