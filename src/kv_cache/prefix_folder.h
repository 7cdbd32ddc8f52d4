#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace tandem {

// Checksummed files in a private folder, within a size limit. Other processes may use the folder too, and anything may
// happen to a file: one that is not exactly as it was written counts as absent. docs/prefix-files.md has the format.
//
// write() and remove_all() are for one thread at a time. The rest may be called from any.
class PrefixFolder {
 public:
  using Time = std::filesystem::file_time_type;

  // Makes its own folder inside `parent`. Throws Error if that cannot be written, or kept private.
  PrefixFolder(const std::filesystem::path& parent, uint64_t limit_bytes);

  // Notes when a file was last used, and says whether it is there.
  [[nodiscard]] bool touch(const std::string& name, Time used) const;
  // Fills all of `contents`, or returns false. A damaged file is removed.
  [[nodiscard]] bool read(const std::string& name, std::span<std::byte> contents) const;
  // Makes room by removing files that were used before `used`, and returns false if those are too few. Throws Error if
  // the disk refuses.
  bool write(const std::string& name, std::span<const std::byte> contents, Time used);
  void remove_all(std::string_view starting_with);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  bool make_room(uint64_t bytes, Time used);

  std::filesystem::path path_;
  uint64_t limit_bytes_;
  uint64_t room_bytes_ = 0;  // that may be written before the folder is measured again
};

}  // namespace tandem
