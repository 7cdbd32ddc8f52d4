#include "cli/shutdown.h"

#include <semaphore.h>

#include <atomic>
#include <csignal>
#include <cstdlib>

#include "base/log.h"

namespace tandem::shutdown {
namespace {

sem_t requested;  // POSIX's, since a signal handler may post to it
std::atomic<bool> waiting{false};
std::atomic<int> exit_status{EXIT_SUCCESS};
std::optional<std::string> fault;  // written by whoever ends the wait, before it does

// Loading has nothing to tidy up, and an unfinished download resumes.
void claim_wait_or_exit() {
  if (!waiting.exchange(false)) std::_Exit(exit_status);
}

void on_signal(int /*number*/) {
  claim_wait_or_exit();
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
  log::error("The engine cannot go on: {}", reason);
  exit_status = EXIT_FAILURE;
  claim_wait_or_exit();
  fault = reason;
  sem_post(&requested);
}

std::optional<std::string> wait(const std::function<void()>& announce) {
  waiting = true;
  announce();
  while (sem_wait(&requested) != 0) continue;
  return fault;
}

}  // namespace tandem::shutdown
