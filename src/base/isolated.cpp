#include "base/isolated.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>

#include "base/cgroup.h"
#include "base/error.h"

namespace tandem {
namespace {

constexpr int kThrew = 3;
constexpr int kWallSecondsPerProcessorSecond = 6;  // on a machine that is busy decoding

void lower_limit(int resource, rlim_t value) {
  const rlimit limit{value, value};
  setrlimit(resource, &limit);
}

[[noreturn]] void be_the_child(const std::function<std::string()>& work, const WorkLimits& limits, size_t mapped_bytes,
                               int output) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  for (const int number : {SIGINT, SIGTERM, SIGPIPE, SIGALRM}) std::signal(number, SIG_DFL);
  // Its copies of the server's sockets would keep them open.
  dup2(output, STDOUT_FILENO);
  closefrom(STDERR_FILENO);
  lower_limit(RLIMIT_CORE, 0);
  lower_limit(RLIMIT_CPU, limits.processor_seconds);
  lower_limit(RLIMIT_AS, mapped_bytes + limits.memory_bytes);
  alarm(limits.processor_seconds * kWallSecondsPerProcessorSecond);

  int status = 0;
  std::string result;
  try {
    result = work();
  } catch (const std::bad_alloc&) {
    _exit(1);
  } catch (const std::exception& error) {
    result = error.what();
    status = kThrew;
  }
  if (result.size() > limits.result_bytes) _exit(1);
  for (std::string_view rest = result; !rest.empty();) {
    const ssize_t written = write(STDOUT_FILENO, rest.data(), rest.size());
    if (written <= 0) _exit(1);
    rest.remove_prefix(written);
  }
  _exit(status);
}

}  // namespace

std::string run_isolated(const std::function<std::string()>& work, const WorkLimits& limits,
                         const std::string& too_much) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail("cannot open a pipe: {}", std::strerror(errno));
  const pid_t child = fork();
  const int problem = errno;
  if (child == 0) be_the_child(work, limits, read_number("/proc/self/status", "VmSize:").value_or(0) * 1024, ends[1]);
  close(ends[1]);
  std::string result;
  std::array<char, 65536> piece{};
  for (ssize_t count = 1; count > 0 || (count < 0 && errno == EINTR);) {
    count = read(ends[0], piece.data(), piece.size());
    if (count > 0) result.append(piece.data(), count);
  }
  close(ends[0]);
  if (child < 0) fail("cannot start a process: {}", std::strerror(problem));
  int status = -1;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
  if (status != 0) throw BadRequest(WIFEXITED(status) && WEXITSTATUS(status) == kThrew ? result : too_much);
  return result;
}

}  // namespace tandem
