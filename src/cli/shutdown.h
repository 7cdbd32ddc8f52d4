#pragma once

#include <functional>
#include <optional>
#include <string>

// How the serving process ends. The state is global because signals are.
namespace tandem::shutdown {

// From now on SIGINT and SIGTERM exit with status 0: at once, unless the first of them ends a wait().
void catch_signals();

// Ends a wait() with this reason. Safe from any thread, and the first reason counts.
void report_fault(const std::string& reason);

// Calls `announce`, then blocks until a signal or a fault. Returns the fault's reason.
std::optional<std::string> wait(const std::function<void()>& announce);

}  // namespace tandem::shutdown
