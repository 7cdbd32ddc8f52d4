#include "engine/archive/prefix_archive.h"

#include <algorithm>

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "engine/archive/popular_experts.h"

namespace tandem {
namespace {

constexpr size_t kMostWaitingSaves = 64;
constexpr size_t kPagesBetweenSnapshots = 8192 / kPageTokens;
constexpr double kMostSecondsToFinish = 30;
constexpr double kSecondsBetweenPopularExperts = 60;

// By page. The next turn resumes at the last snapshot, or at the prompt's last if its template rewrites the answer.
// Other requests resume at tips. The rest would only wear the disk, so few of them are saved.
std::vector<bool> snapshots_worth_saving(std::span<const PrefixCache::Whereabouts> pages, int prompt_tokens) {
  std::vector<bool> chosen(pages.size());
  for (size_t end : {pages.size(), std::min<size_t>(pages.size(), (prompt_tokens - 1) / kPageTokens)}) {
    while (end > 0 && pages[end - 1].snapshot < 0) --end;
    if (end > 0) chosen[end - 1] = true;
  }
  size_t stretches = 0;
  for (size_t page = 0; page < pages.size(); ++page) {
    if (pages[page].snapshot < 0) continue;
    const size_t before = std::exchange(stretches, (page + 1) / kPagesBetweenSnapshots);
    if (pages[page].is_tip || stretches > before) chosen[page] = true;
  }
  return chosen;
}

}  // namespace

// One prefix's files, as a job on either thread sees them.
class PrefixArchive::Files {
 public:
  Files(PrefixArchive& archive, const Prefix& prefix)
      : archive_(archive), prefix_(prefix), names_(archive.names_.of_pages(prefix.salt, prefix.tokens)) {}

  [[nodiscard]] size_t pages() const { return names_.size(); }
  [[nodiscard]] bool touch(Kind kind, size_t page) const {
    return archive_.folder_.touch(name(kind, page), used(page));
  }

  bool bring_back(Kind kind, size_t page) {
    buffer_.resize(archive_.port_.bytes(kind));
    return archive_.folder_.read(name(kind, page), buffer_) &&
           archive_.errands_.ask([&] { return archive_.port_.copy_in(kind, prefix_.salt, tokens(page), buffer_); });
  }

  // Nothing is written if the cache has been flushed since it had that many `flushes`.
  bool save(Kind kind, size_t page, int flushes) {
    if (touch(kind, page)) return true;
    buffer_.resize(archive_.port_.bytes(kind));
    if (!archive_.errands_.ask([&] { return archive_.port_.copy_out(kind, prefix_.salt, tokens(page), buffer_); }))
      return false;
    const std::lock_guard lock(archive_.writing_);
    if (archive_.flushes_ != flushes) return false;
    if (!archive_.folder_.write(name(kind, page), buffer_, used(page)))
      fail("there is no room for more than {} tokens; free some disk, or raise --prefix-cache-disk-size",
           page * kPageTokens);
    archive_.is_failing_ = false;
    return true;
  }

 private:
  [[nodiscard]] std::string name(Kind kind, size_t page) const {
    return names_[page] + (kind == Kind::kPage ? ".page" : ".snapshot");
  }
  [[nodiscard]] std::span<const int32_t> tokens(size_t page) const {
    return std::span(prefix_.tokens).first((page + 1) * kPageTokens);
  }
  // Later pages count as older, so that a prefix shrinks from its end.
  [[nodiscard]] PrefixFolder::Time used(size_t page) const { return started_ - std::chrono::microseconds(page); }

  PrefixArchive& archive_;
  const Prefix& prefix_;
  std::vector<std::string> names_;
  PrefixFolder::Time started_ = PrefixFolder::Time::clock::now();
  std::vector<std::byte> buffer_;
};

PrefixArchive::PrefixArchive(PrefixFolder& folder, Instance& instance, Scheduler& scheduler, std::function<void()> wake)
    : folder_(folder),
      instance_(instance),
      popular_experts_name_(popular_experts_name(instance.model())),
      port_(instance, scheduler),
      names_(port_.identity()),
      errands_(std::move(wake)) {
  log::info("Prefixes are also kept in {}, at {} a token", folder.path().string(),
            log::bytes(port_.bytes(Kind::kPage) / kPageTokens));
}

void PrefixArchive::save(const std::string& salt, std::span<const int32_t> tokens, int prompt_tokens) {
  has_news_of_experts_ = instance_.plan().chooses_experts();
  if (monotonic_seconds() > popular_experts_saved_ + kSecondsBetweenPopularExperts) save_popular_experts();
  const std::vector<PrefixCache::Whereabouts> pages = port_.cache().locate(salt, tokens);
  std::vector<bool> snapshots = snapshots_worth_saving(pages, prompt_tokens);
  // Pages after the last snapshot could not be resumed from.
  while (port_.bytes(Kind::kSnapshot) > 0 && !snapshots.empty() && !snapshots.back()) snapshots.pop_back();
  if (snapshots.empty() || writer_.unfinished() >= kMostWaitingSaves) return;
  tokens = tokens.first(snapshots.size() * kPageTokens);
  writer_.add([this, prefix = Prefix{salt, {tokens.begin(), tokens.end()}}, snapshots = std::move(snapshots),
               flushes = flushes_.load()] { write(prefix, snapshots, flushes); });
}

void PrefixArchive::save_popular_experts() {
  if (!std::exchange(has_news_of_experts_, false)) return;
  popular_experts_saved_ = monotonic_seconds();
  writer_.add([this, scores = popular_experts(instance_), flushes = flushes_.load()] {
    try {
      const std::lock_guard lock(writing_);
      if (flushes_ == flushes)
        folder_.write(popular_experts_name_, std::as_bytes(std::span(scores)), PrefixFolder::Time::clock::now());
    } catch (const std::exception& error) {
      log::debug("The popular experts were not saved: {}", error.what());
    }
  });
}

void PrefixArchive::write(const Prefix& prefix, const std::vector<bool>& snapshots, int flushes) {
  try {
    Files files(*this, prefix);
    for (size_t page = 0; page < files.pages() && files.save(Kind::kPage, page, flushes); ++page) {
      if (snapshots[page]) files.save(Kind::kSnapshot, page, flushes);
    }
  } catch (const std::exception& error) {
    if (!std::exchange(is_failing_, true)) log::warning("A prefix was not saved whole: {}", error.what());
  }
}

bool PrefixArchive::restore(const Request& request, CancelFlag cancel) {
  PrefixCache& cache = port_.cache();
  const int length = static_cast<int>(request.prompt.size());
  const int skippable = std::min(request.score_prompt_from.value_or(length), length) - 1;
  const auto tokens = std::span(request.prompt).first(skippable - skippable % cache.stride());
  const size_t reusable = cache.reusable(PrefixCache::Lease(request.cache_salt), tokens);
  if (reusable == tokens.size()) return false;
  ++restoring_;
  reader_.add([this, prefix = Prefix{request.cache_salt, {tokens.begin(), tokens.end()}}, reusable,
               known_pages = cache.locate(request.cache_salt, tokens).size(), cancel = std::move(cancel)] {
    try {
      read(prefix, known_pages, reusable / kPageTokens, cancel);
    } catch (const std::exception& error) {
      log::warning("A saved prefix is not used: {}", error.what());
    }
    errands_.ask([&] {
      --restoring_;
      ++restored_;
      return true;
    });
  });
  return true;
}

void PrefixArchive::read(const Prefix& prefix, size_t known_pages, size_t reusable_pages, const CancelFlag& cancel) {
  const double start = monotonic_seconds();
  const bool needs_snapshot = port_.bytes(Kind::kSnapshot) > 0;
  Files files(*this, prefix);
  size_t end = known_pages;
  while (end < files.pages() && files.touch(Kind::kPage, end)) ++end;
  while (needs_snapshot && end > reusable_pages && !files.touch(Kind::kSnapshot, end - 1)) --end;
  if (end == reusable_pages) return;

  // A request before this one may have brought them back by now.
  size_t page = 0;
  errands_.ask([&] {
    page = port_.cache().locate(prefix.salt, prefix.tokens).size();
    reusable_pages = port_.cache().reusable(PrefixCache::Lease(prefix.salt), prefix.tokens) / kPageTokens;
    return true;
  });
  while (page < end && !*cancel && files.bring_back(Kind::kPage, page)) ++page;
  end = std::min(end, page);
  while (needs_snapshot && end > reusable_pages &&
         !(files.touch(Kind::kSnapshot, end - 1) && files.bring_back(Kind::kSnapshot, end - 1))) {
    --end;
  }
  if (end > reusable_pages) {
    log::info("Prefix: {} tokens read from disk in {:.2f} s", (end - reusable_pages) * kPageTokens,
              monotonic_seconds() - start);
  }
}

// It is the reader's job, so that no later request finds the files.
void PrefixArchive::flush() {
  ++flushes_;
  has_news_of_experts_ = false;
  reader_.add([this] {
    const std::lock_guard lock(writing_);
    folder_.remove_all(names_.stem());
    folder_.remove_all(popular_experts_name_);
  });
}

void PrefixArchive::run_errands(double seconds) {
  const double deadline = monotonic_seconds() + seconds;
  errands_.run(0);
  while (restoring_ > 0 && restored_ == 0 && monotonic_seconds() < deadline)
    errands_.run(deadline - monotonic_seconds());
}

void PrefixArchive::finish_saving() {
  save_popular_experts();
  const double deadline = monotonic_seconds() + kMostSecondsToFinish;
  while (writer_.unfinished() + reader_.unfinished() > 0 && monotonic_seconds() < deadline) errands_.run(0.01);
}

}  // namespace tandem
