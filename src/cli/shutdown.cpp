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
// Written by whoever ends the wait, before it does.
std::atomic<int> last_signal{0};
std::optional<std::string> fault;

// Loading has nothing to tidy up, and an unfinished download resumes.
void claim_wait_or_exit() {
  if (!waiting.exchange(false)) std::_Exit(exit_status);
}

void on_signal(int number) {
  claim_wait_or_exit();
  last_signal = number;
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

void end_wait() {
  if (waiting.exchange(false)) sem_post(&requested);
}

Cause wait(const std::function<void()>& begin) {
  waiting = true;
  begin();
  while (sem_wait(&requested) != 0) continue;
  return {last_signal.exchange(0), fault};
}

}  // namespace tandem::shutdown
