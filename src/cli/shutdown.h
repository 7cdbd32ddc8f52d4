#pragma once

#include <functional>
#include <optional>
#include <string>

// How the serving process ends. The first signal or fault during wait() ends the wait. Any other ends the process at
// once, since it is then still loading, or stuck in stopping. The state is global because signals are.
namespace tandem::shutdown {

// SIGINT and SIGTERM. Call it before the others.
void catch_signals();

// Logs the reason. Safe from any thread.
void report_fault(const std::string& reason);

// Calls `announce`, then blocks until a signal or a fault. Returns the fault's reason.
std::optional<std::string> wait(const std::function<void()>& announce);

}  // namespace tandem::shutdown
