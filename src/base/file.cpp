#include "base/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <future>
#include <random>
#include <system_error>

#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"

namespace tandem {
namespace {

constexpr size_t kDiskBlockBytes = 4096;
constexpr size_t kUncachedReadBytes = size_t{768} << 10;

thread_local int uncached_reads = 0;

// A copy can restore the time of modification, but not that of the status change.
FileVersion version_in(const struct stat& status) {
  return {static_cast<int64_t>(status.st_ino),
          status.st_size,
          status.st_mtim.tv_sec,
          status.st_mtim.tv_nsec,
          status.st_ctim.tv_sec,
          status.st_ctim.tv_nsec};
}

[[noreturn]] void refuse_changed_file(const std::string& path) {
  fail("{} changed while it was being read; wait for whatever is writing it, and start again", path);
}

}  // namespace

UncachedReads::UncachedReads() { ++uncached_reads; }

UncachedReads::~UncachedReads() { --uncached_reads; }

void require_version(const std::string& path, const FileVersion& version) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0 || version_in(status) != version) refuse_changed_file(path);
}

File::File(const std::filesystem::path& path, Mode mode) : name_(path.string()) {
  const int access = mode == Mode::kAppend ? O_RDWR | O_CREAT | O_APPEND : O_RDONLY;
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  descriptor_ = ::open(name_.c_str(), access | O_CLOEXEC | O_NONBLOCK, 0666);
  if (descriptor_ < 0) fail_to("open");
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    ::close(descriptor_);
    fail("{} is not a regular file", name_);
  }
  version_ = version_in(status);
}

File::~File() {
  ::close(descriptor_);
  if (direct_descriptor_ >= 0) ::close(direct_descriptor_);
}

uint64_t File::size() const {
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0) fail_to("measure");
  return status.st_size;
}

size_t File::read_some(int descriptor, uint64_t offset, std::span<std::byte> destination) const {
  while (true) {
    const ssize_t count = ::pread(descriptor, destination.data(), destination.size(), static_cast<off_t>(offset));
    if (count >= 0) return count;
    if (errno != EINTR) fail_to("read");
  }
}

// O_DIRECT takes only whole blocks. Where a file system lacks it, the pages are dropped after the read.
size_t File::read_uncached(uint64_t offset, std::span<std::byte> destination) const {
  std::call_once(reopened_, [this] {
    direct_descriptor_ = ::open(fmt::format("/proc/self/fd/{}", descriptor_).c_str(), O_RDONLY | O_DIRECT | O_CLOEXEC);
  });
  if (direct_descriptor_ < 0) {
    const size_t count = read_some(descriptor_, offset, destination);
    ::posix_fadvise(descriptor_, static_cast<off_t>(offset), static_cast<off_t>(count), POSIX_FADV_DONTNEED);
    return count;
  }
  thread_local const Buffer memory = allocate_host(kUncachedReadBytes);
  std::byte* blocks = memory.get();
  const size_t before = offset % kDiskBlockBytes;
  const size_t wanted = std::min(round_up(before + destination.size(), kDiskBlockBytes), kUncachedReadBytes);
  const size_t count = std::max(read_some(direct_descriptor_, offset - before, {blocks, wanted}), before) - before;
  return std::copy_n(blocks + before, std::min(count, destination.size()), destination.data()) - destination.data();
}

void File::read(uint64_t offset, std::span<std::byte> destination) const {
  while (!destination.empty()) {
    const size_t count =
        uncached_reads > 0 ? read_uncached(offset, destination) : read_some(descriptor_, offset, destination);
    if (count == 0) fail("{} shrank while it was being read; wait for whatever is writing it, and start again", name_);
    offset += count;
    destination = destination.subspan(count);
  }
}

void File::require_unchanged() const {
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0 || version_in(status) != version_) refuse_changed_file(name_);
}

std::string ByteSource::read_text(uint64_t offset, size_t count) const {
  std::string text(count, '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

void File::append(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to("write");
    bytes.remove_prefix(count);
  }
}

void File::clear() {
  if (::ftruncate(descriptor_, 0) != 0) fail_to("empty");
}

void File::sync() {
  if (::fdatasync(descriptor_) != 0) fail_to("write");
}

bool File::try_lock() { return ::flock(descriptor_, LOCK_EX | LOCK_NB) == 0; }

void File::lock() {
  while (::flock(descriptor_, LOCK_EX) != 0) {
    if (errno != EINTR) fail_to("lock");
  }
}

void File::fail_to(std::string_view action) const {
  fail("cannot {} {}: {}", action, name_, std::generic_category().message(errno));
}

double measure_disk_rate(const std::filesystem::path& path) {
  constexpr int kReaders = 16;
  constexpr double kSeconds = 0.3;
  const File file(path);
  const uint64_t bytes = std::min<uint64_t>(file.size(), kUncachedReadBytes);
  const double start = monotonic_seconds();
  const auto read_for_a_while = [&, places = file.size() / std::max<uint64_t>(bytes, 1)](int seed) {
    const UncachedReads uncached;
    std::vector<std::byte> buffer(bytes);
    std::mt19937_64 random(seed);
    double total = 0;
    for (; places > 0 && monotonic_seconds() < start + kSeconds; total += static_cast<double>(bytes))
      file.read(random() % places * bytes, buffer);
    return total;
  };
  std::vector<std::future<double>> readers(kReaders);
  for (int seed = 0; seed < kReaders; ++seed) readers[seed] = std::async(std::launch::async, read_for_a_while, seed);
  double total = 0;
  for (std::future<double>& reader : readers) total += reader.get();
  return total / (monotonic_seconds() - start);
}

std::string read_small_file(const std::filesystem::path& path, uint64_t max_bytes) {
  const File file(path);
  const uint64_t size = file.size();
  if (size > max_bytes) {
    fail("{} has {} bytes, over the limit of {}; check that it is the right file", file.name(), size, max_bytes);
  }
  return file.read_text(0, size);
}

void refuse_lfs_pointer(std::string_view first_bytes, std::string_view file) {
  if (first_bytes.starts_with("version https://git-lfs")) {
    fail("{} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder", file);
  }
}

}  // namespace tandem
