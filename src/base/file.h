#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <mutex>
#include <span>
#include <string>
#include <string_view>

namespace tandem {

// A file's inode number, size, and times of change. Writing to the file, or replacing it, changes them.
using FileVersion = std::array<int64_t, 6>;

// Throws unless `path` still leads to that version of a file.
void require_version(const std::string& path, const FileVersion& version);

// A file here or elsewhere. Every failure throws an Error that names it.
class ByteSource {
 public:
  virtual ~ByteSource() = default;

  [[nodiscard]] virtual const std::string& name() const = 0;
  [[nodiscard]] virtual uint64_t size() const = 0;
  // Safe from many threads at once.
  virtual void read(uint64_t offset, std::span<std::byte> destination) const = 0;

  // Throws if it has changed since it was opened.
  virtual void require_unchanged() const {}

  [[nodiscard]] std::string read_text(uint64_t offset, size_t count) const;
};

// While one lives, its thread's reads from any File bypass the page cache, wherever they start and end.
class UncachedReads {
 public:
  UncachedReads();
  UncachedReads(const UncachedReads&) = delete;
  UncachedReads& operator=(const UncachedReads&) = delete;
  ~UncachedReads();
};

// An open regular file.
class File final : public ByteSource {
 public:
  enum class Mode : uint8_t {
    kRead,
    kAppend,  // creates the file, and can read it too
  };

  explicit File(const std::filesystem::path& path, Mode mode = Mode::kRead);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() override;

  [[nodiscard]] const std::string& name() const override { return name_; }
  [[nodiscard]] uint64_t size() const override;
  void read(uint64_t offset, std::span<std::byte> destination) const override;
  void require_unchanged() const override;
  // As it was when it was opened.
  [[nodiscard]] const FileVersion& version() const { return version_; }

  void append(std::string_view bytes);
  void clear();
  void sync();

  // An exclusive advisory lock, held until the file is closed.
  [[nodiscard]] bool try_lock();
  void lock();

 private:
  size_t read_some(int descriptor, uint64_t offset, std::span<std::byte> destination) const;
  size_t read_uncached(uint64_t offset, std::span<std::byte> destination) const;
  [[noreturn]] void fail_to(std::string_view action) const;

  std::string name_;
  int descriptor_;
  mutable std::once_flag reopened_;
  mutable int direct_descriptor_ = -1;
  FileVersion version_{};
};

// Bytes a second, from many large reads at random places of a file. It takes a fraction of a second.
double measure_disk_rate(const std::filesystem::path& path);

std::string read_small_file(const std::filesystem::path& path, uint64_t max_bytes);

// Refuses the placeholder that `git clone` leaves where Git LFS is not installed.
void refuse_lfs_pointer(std::string_view first_bytes, std::string_view file);

}  // namespace tandem
