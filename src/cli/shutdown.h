#pragma once

#include <functional>
#include <optional>
#include <string>

// How the serving process ends. The first signal or fault during wait() ends the wait. Any other ends the process at
// once, since it is then still loading, or stuck in stopping. The state is global because signals are.
namespace tandem::shutdown {

struct Cause {
  int signal = 0;
  std::optional<std::string> fault;
};

// SIGINT and SIGTERM. Call it before the others.
void catch_signals();

// Logs the reason. Safe from any thread.
void report_fault(const std::string& reason);

// Ends the wait, if there is one, with no cause. Safe from any thread.
void end_wait();

// Calls `begin`, then blocks until something ends the wait.
Cause wait(const std::function<void()>& begin);

}  // namespace tandem::shutdown
