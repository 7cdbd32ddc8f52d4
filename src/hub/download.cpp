#include "hub/download.h"

#include <openssl/evp.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <memory>
#include <thread>

#include "base/error.h"
#include "base/file.h"
#include "base/log.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// The hash that the hub names a file by.
class Digest {
 public:
  explicit Digest(const RemoteFile& file) {
    const bool is_git_blob = file.hash.size() == 40;
    if (!context_ || EVP_DigestInit(context_.get(), is_git_blob ? EVP_sha1() : EVP_sha256()) != 1) {
      fail("OpenSSL cannot compute the hash of {}; download the model with another tool", file.name);
    }
    if (is_git_blob) add(fmt::format("blob {}", file.bytes) + '\0');
  }

  void add(std::string_view bytes) { EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()); }

  std::string finish() {
    std::array<unsigned char, EVP_MAX_MD_SIZE> bytes{};
    unsigned count = 0;
    EVP_DigestFinal(context_.get(), bytes.data(), &count);
    std::string hex;
    for (unsigned i = 0; i < count; ++i) hex += fmt::format("{:02x}", bytes[i]);
    return hex;
  }

 private:
  std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context_{EVP_MD_CTX_new(), &EVP_MD_CTX_free};
};

// A line that redraws itself on a terminal, and an occasional log line elsewhere.
class Progress {
 public:
  Progress(const RemoteFile& file, uint64_t done) : file_(file), done_at_start_(done) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() {
    if (on_terminal_) std::fputs("\r\033[K", stderr);
  }

  void show(uint64_t done) {
    const Clock::time_point now = Clock::now();
    if (now - shown_ < (on_terminal_ ? 200ms : 5000ms) || done <= done_at_start_) return;
    shown_ = now;
    const double rate =
        static_cast<double>(done - done_at_start_) / std::chrono::duration<double>(now - start_).count();
    const std::string line =
        fmt::format("{}: {}% of {}, {:.1f} MB/s, {:.0f} s left", file_.name, 100 * done / file_.bytes,
                    log::bytes(file_.bytes), rate / 1e6, static_cast<double>(file_.bytes - done) / rate);
    if (on_terminal_) {
      std::fprintf(stderr, "\r%s\033[K", line.c_str());
    } else {
      log::info("{}", line);
    }
  }

 private:
  const RemoteFile& file_;
  uint64_t done_at_start_;
  bool on_terminal_ = isatty(STDERR_FILENO) == 1;
  Clock::time_point start_ = Clock::now();
  Clock::time_point shown_ = start_;
};

// The first bytes of a file on disk, and their running hash.
class PartialFile {
 public:
  PartialFile(const fs::path& path, const RemoteFile& remote)
      : remote_(remote), file_(path, File::Mode::kAppend), digest_(remote), size_(file_.size()) {
    if (size_ > remote.bytes) clear();
    constexpr uint64_t kPiece = 1 << 20;
    for (uint64_t at = 0; at < size_; at += kPiece) digest_.add(file_.read_text(at, std::min(kPiece, size_ - at)));
  }

  [[nodiscard]] uint64_t size() const { return size_; }

  void append(std::string_view bytes) {
    if (bytes.size() > remote_.bytes - size_) {
      fail("the hub sent more than the {} bytes of {}; check HF_ENDPOINT and any proxy", remote_.bytes, remote_.name);
    }
    file_.append(bytes);
    digest_.add(bytes);
    size_ += bytes.size();
  }

  void clear() {
    file_.clear();
    digest_ = Digest(remote_);
    size_ = 0;
  }

  bool finish_and_verify() {
    file_.sync();
    return digest_.finish() == remote_.hash;
  }

 private:
  const RemoteFile& remote_;
  File file_;
  Digest digest_;
  uint64_t size_;
};

// Returns why the transfer broke, if it is known.
std::string transfer_rest(const HubClient& hub, const RemoteFile& file, PartialFile& partial) {
  Progress progress(file, partial.size());
  bool started = false;
  return hub.transfer(file, partial.size(), [&](const HttpClientResponse& response, std::string_view bytes) {
    const bool ignored_range = !std::exchange(started, true) && response.status != 206;
    if (ignored_range) partial.clear();
    partial.append(bytes);
    progress.show(partial.size());
  });
}

void transfer_with_retries(const HubClient& hub, const RemoteFile& file, PartialFile& partial) {
  constexpr std::array kPauses{100ms, 500ms, 2000ms};
  size_t fruitless_tries = 0;
  uint64_t furthest = partial.size();
  while (partial.size() < file.bytes) {
    std::string failure = transfer_rest(hub, file, partial);
    if (partial.size() == file.bytes) return;
    if (failure.empty()) failure = "the response ended early";
    if (partial.size() > furthest) fruitless_tries = 0;
    furthest = std::max(furthest, partial.size());
    if (fruitless_tries == kPauses.size()) {
      fail("the download of {} from {} stopped at {} of {} bytes ({}); run again to resume it", file.name,
           hub.repo_id(), partial.size(), file.bytes, failure);
    }
    log::warning("{}: {}; trying again", file.name, failure);
    std::this_thread::sleep_for(kPauses[fruitless_tries++]);
  }
}

void download_blob(const HubClient& hub, const RepoCache& cache, const RemoteFile& file) {
  const fs::path path = cache.partial_blob(file.hash);
  PartialFile partial(path, file);
  const bool resumed = partial.size() > 0;
  log::info("downloading {} of {} ({}){}", file.name, hub.repo_id(), log::bytes(file.bytes),
            resumed ? ", resuming after " + log::bytes(partial.size()) : "");
  transfer_with_retries(hub, file, partial);
  bool intact = partial.finish_and_verify();
  if (!intact && resumed) {
    log::warning("{}: the part that an earlier run left was damaged; starting again", file.name);
    partial.clear();
    transfer_with_retries(hub, file, partial);
    intact = partial.finish_and_verify();
  }
  if (!intact) {
    fs::remove(path);
    fail("{} of {} arrived with the wrong hash and was deleted; run again", file.name, hub.repo_id());
  }
  fs::rename(path, cache.blob(file.hash));
}

uint64_t size_or_zero(const fs::path& path) { return fs::exists(path) ? fs::file_size(path) : 0; }

bool has_blob(const RepoCache& cache, const RemoteFile& file) {
  return fs::exists(cache.blob(file.hash)) && fs::file_size(cache.blob(file.hash)) == file.bytes;
}

void check_disk(const HubClient& hub, const RepoCache& cache, const std::vector<RemoteFile>& files) {
  uint64_t needed = 0;
  for (const RemoteFile& file : files) {
    if (has_blob(cache, file)) continue;
    needed += file.bytes - std::min(file.bytes, size_or_zero(cache.partial_blob(file.hash)));
  }
  const uint64_t available = fs::space(cache.folder()).available;
  if (needed > available) {
    fail(
        "downloading {} needs {} in {}, and {} is free; make room, or name a larger disk with --download-dir or "
        "HF_HUB_CACHE",
        hub.repo_id(), log::bytes(needed), cache.folder().parent_path().string(), log::bytes(available));
  }
  if (files.size() > 1) log::info("{}: {} to download, in {} files", hub.repo_id(), log::bytes(needed), files.size());
}

}  // namespace

void download(const HubClient& hub, const RepoCache& cache, const std::vector<RemoteFile>& files) {
  fs::create_directories(cache.folder());
  check_disk(hub, cache, files);
  for (const RemoteFile& file : files) {
    fs::create_directories(cache.blob(file.hash).parent_path());
    fs::create_directories(cache.lock_file(file.hash).parent_path());
    File lock(cache.lock_file(file.hash), File::Mode::kAppend);
    if (!lock.try_lock()) {
      log::info("waiting for another program that is downloading {}", file.name);
      lock.lock();
    }
    if (!has_blob(cache, file)) download_blob(hub, cache, file);
    cache.link(file.commit, file.name, file.hash);
  }
}

}  // namespace tandem
