#include "kv_cache/prefix_folder.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <vector>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/error.h"
#include "base/file.h"
#include "base/log.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kVersion = 1;
constexpr uint64_t kSpareDiskBytes = uint64_t{1} << 30;
constexpr uint64_t kMeasurementsPerLimit = 16;
constexpr std::string_view kDraftStem = "draft-";

struct Header {
  std::array<char, 8> magic{'T', 'A', 'N', 'D', 'E', 'M', 'K', 'V'};
  uint64_t version = kVersion;
  uint64_t checksum = 0;

  bool operator==(const Header&) const = default;
};

// The name is the seed, so another page's file does not pass for this one's.
Header header_of(const std::string& name, std::span<const std::byte> contents) {
  return {.checksum = XXH3_64bits_withSeed(contents.data(), contents.size(), XXH3_64bits(name.data(), name.size()))};
}

// An empty file that only its owner can read.
fs::path make_draft(const fs::path& folder) {
  std::string path = folder / (std::string(kDraftStem) + "XXXXXX");
  const int descriptor = ::mkstemp(path.data());
  if (descriptor < 0) fail("cannot write in {}: {}", folder.string(), std::generic_category().message(errno));
  ::close(descriptor);
  return path;
}

void remove_quietly(const fs::path& path) {
  std::error_code ignored;
  fs::remove(path, ignored);
}

struct StoredFile {
  fs::path path;
  uint64_t bytes;
  PrefixFolder::Time used;
};

// Files may come and go meanwhile.
std::vector<StoredFile> list_files(const fs::path& folder) {
  std::vector<StoredFile> files;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != end(entry); entry.increment(error)) {
    std::error_code no_size;
    std::error_code no_time;
    StoredFile file{entry->path(), entry->file_size(no_size), entry->last_write_time(no_time)};
    if (!no_size && !no_time) files.push_back(std::move(file));
  }
  return files;
}

// Whoever can replace the files can choose the model's answers.
void make_private_folder(const fs::path& parent, const fs::path& folder) {
  std::error_code error;
  fs::create_directories(parent, error);
  if (!error && ::mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST) error.assign(errno, std::generic_category());
  if (error) fail("cannot make {}: {}", folder.string(), error.message());
  struct stat status{};
  if (::stat(parent.c_str(), &status) != 0 || (status.st_mode & (S_IWOTH | S_ISVTX)) == S_IWOTH)
    fail("anyone can replace what is in {}", parent.string());
  if (::lstat(folder.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) || status.st_uid != ::geteuid() ||
      ::chmod(folder.c_str(), S_IRWXU) != 0) {
    fail("{} is not a folder of this user's own", folder.string());
  }
}

}  // namespace

PrefixFolder::PrefixFolder(const fs::path& parent, uint64_t limit_bytes)
    : path_(parent / fmt::format("tandem-prefixes-v{}", kVersion)), limit_bytes_(limit_bytes) {
  try {
    make_private_folder(parent, path_);
    make_draft(path_);
  } catch (const Error& error) {
    fail("{}; give --prefix-cache-dir another folder", error.what());
  }
  // That trial's, and those of a server that was killed. A running one loses a write, and no more.
  remove_all(kDraftStem);
  make_room(0, Time::max());
}

bool PrefixFolder::touch(const std::string& name, Time used) const {
  std::error_code error;
  fs::last_write_time(path_ / name, used, error);
  return !error;
}

bool PrefixFolder::read(const std::string& name, std::span<std::byte> contents) const {
  try {
    const File file(path_ / name);
    Header header;
    if (file.size() == sizeof(header) + contents.size()) {
      file.read(0, std::as_writable_bytes(std::span(&header, 1)));
      file.read(sizeof(header), contents);
      if (header == header_of(name, contents)) return true;
    }
    log::warning("{} is damaged, so its tokens are computed again", file.name());
  } catch (const Error& error) {
    log::debug("A saved prefix is not used: {}", error.what());
  }
  remove_quietly(path_ / name);
  return false;
}

// There is no fsync. After a power cut the checksum shows what did not reach the disk.
bool PrefixFolder::write(const std::string& name, std::span<const std::byte> contents, Time used) {
  const Header header = header_of(name, contents);
  const uint64_t bytes = sizeof(header) + contents.size();
  if (bytes > room_bytes_ && !make_room(bytes, used)) return false;
  room_bytes_ -= bytes;
  const fs::path draft = make_draft(path_);
  try {
    File file(draft, File::Mode::kAppend);
    file.append({reinterpret_cast<const char*>(&header), sizeof(header)});
    file.append({reinterpret_cast<const char*>(contents.data()), contents.size()});
    fs::permissions(draft, fs::perms::owner_read | fs::perms::owner_write);
    fs::last_write_time(draft, used);
    fs::rename(draft, path_ / name);
  } catch (const std::runtime_error& error) {
    remove_quietly(draft);
    throw Error(error.what());
  }
  return true;
}

void PrefixFolder::remove_all(std::string_view starting_with) {
  for (const StoredFile& file : list_files(path_)) {
    if (file.path.filename().string().starts_with(starting_with)) remove_quietly(file.path);
  }
}

// The folder is measured, and not reckoned, as other servers write to it. Each time clears room for many files.
bool PrefixFolder::make_room(uint64_t bytes, Time used) {
  std::vector<StoredFile> files = list_files(path_);
  std::ranges::sort(files, {}, &StoredFile::used);
  uint64_t total = 0;
  for (const StoredFile& file : files) total += file.bytes;
  std::error_code error;
  const uint64_t available = fs::space(path_, error).available;
  const uint64_t on_disk = std::max(total + available, kSpareDiskBytes) - kSpareDiskBytes;
  const uint64_t limit = error ? limit_bytes_ : std::min(limit_bytes_, on_disk);
  if (bytes > limit) {
    room_bytes_ = 0;
    return false;
  }
  const uint64_t wanted = bytes == 0 ? 0 : std::max(bytes, limit / kMeasurementsPerLimit);
  for (const StoredFile& file : files) {
    if (total + wanted <= limit || file.used >= used) break;
    remove_quietly(file.path);
    total -= file.bytes;
  }
  room_bytes_ = std::min(wanted, limit - std::min(total, limit));
  return bytes <= room_bytes_;
}

}  // namespace tandem
