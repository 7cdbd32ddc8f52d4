#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace tandem {

// An open regular file. Every failure throws an Error that names it.
class File {
 public:
  enum class Mode : uint8_t { kRead, kAppend };  // kAppend creates the file, and can read it too

  explicit File(const std::filesystem::path& path, Mode mode = Mode::kRead);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] uint64_t size() const;

  // Safe from many threads at once.
  void read(uint64_t offset, std::span<std::byte> destination) const;
  [[nodiscard]] std::string read_text(uint64_t offset, size_t count) const;

  void append(std::string_view bytes);
  void clear();
  void sync();

  // An exclusive advisory lock, held until the file is closed.
  [[nodiscard]] bool try_lock();
  void lock();

 private:
  [[noreturn]] void fail_to(std::string_view action) const;

  std::string name_;
  int descriptor_;
};

std::string read_small_file(const std::filesystem::path& path, uint64_t max_bytes);

// Refuses the placeholder that `git clone` leaves where Git LFS is not installed.
void refuse_lfs_pointer(std::string_view first_bytes, std::string_view file);

}  // namespace tandem
