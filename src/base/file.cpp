#include "base/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/error.h"

namespace tandem {
namespace {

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

void require_version(const std::string& path, const FileVersion& version) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0 || version_in(status) != version) refuse_changed_file(path);
}

File::File(const std::filesystem::path& path, Mode mode) : name_(path.string()) {
  const int access =
      mode == Mode::kAppend ? O_RDWR | O_CREAT | O_APPEND : O_RDONLY | (mode == Mode::kReadDirect ? O_DIRECT : 0);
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

File::~File() { ::close(descriptor_); }

uint64_t File::size() const {
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0) fail_to("measure");
  return status.st_size;
}

void File::read(uint64_t offset, std::span<std::byte> destination) const {
  while (!destination.empty()) {
    const ssize_t count = ::pread(descriptor_, destination.data(), destination.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to("read");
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
