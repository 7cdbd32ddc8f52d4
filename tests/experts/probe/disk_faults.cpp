// For LD_PRELOAD. Once the folder that FAULT_DISK names holds a file called slow, flaky, broken or short, pread() is
// so.

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <string>

namespace {

bool has_fault(const char* name) {
  const char* folder = std::getenv("FAULT_DISK");
  return folder != nullptr && access((std::string(folder) + "/" + name).c_str(), F_OK) == 0;
}

std::atomic<unsigned> reads;

}  // namespace

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): the C library's are reserved names
extern "C" ssize_t pread(int descriptor, void* destination, size_t bytes, off_t offset) {
  constexpr size_t kBlockBytes = 4096;
  const unsigned number = ++reads;
  if (has_fault("short")) return 0;
  if (has_fault("broken") || (number % 1009 == 0 && has_fault("flaky"))) {
    errno = EIO;
    return -1;
  }
  if (number % 5 == 0 && has_fault("slow")) {
    usleep(number * 7919 % 3000);
    if (bytes > 2 * kBlockBytes) bytes = 2 * kBlockBytes;
  }
  return syscall(SYS_pread64, descriptor, destination, bytes, offset);
}
