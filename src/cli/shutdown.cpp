#include "cli/shutdown.h"

#include <semaphore.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <mutex>

namespace tandem::shutdown {
namespace {

sem_t requested;  // POSIX's, since a signal handler may post to it
std::atomic<bool> waiting{false};
std::mutex fault_mutex;
std::optional<std::string> fault;

// Loading has nothing to tidy up, and an unfinished download resumes.
void on_signal(int /*number*/) {
  if (!waiting.exchange(false)) std::_Exit(EXIT_SUCCESS);
  sem_post(&requested);
}

}  // namespace

void catch_signals() {
  sem_init(&requested, 0, 0);
  std::signal(SIGINT, on_signal);
  std::signal(SIGTERM, on_signal);
  std::signal(SIGPIPE, SIG_IGN);
}

void report_fault(const std::string& reason) {
  const std::scoped_lock lock(fault_mutex);
  if (!fault) fault = reason;
  sem_post(&requested);
}

std::optional<std::string> wait(const std::function<void()>& announce) {
  waiting = true;
  announce();
  while (sem_wait(&requested) != 0) continue;
  const std::scoped_lock lock(fault_mutex);
  return fault;
}

}  // namespace tandem::shutdown
