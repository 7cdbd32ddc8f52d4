#include "base/team.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/spin.h"
#include "base/topology.h"

namespace tandem {

Team::Team(const std::vector<int>& processors, std::function<void()> release)
    : release_(std::move(release)), finished_(processors.size()) {
  for (int rank = 1; rank < std::ssize(processors); ++rank) {
    threads_.emplace_back([this, rank, processor = processors[rank]] {
      pthread_setname_np(pthread_self(), fmt::format("rank {}", rank).c_str());
      pin_current_thread(processor);
      serve(rank);
    });
  }
}

Team::~Team() {
  job_ = nullptr;
  ++started_;
  started_.notify_all();
}

void Team::run(const Job& job) {
  if (threads_.empty()) return job(0);
  job_ = &job;
  unfinished_ = threads_.size();
  ++started_;
  started_.notify_all();
  attempt(0);
  for (uint32_t left = unfinished_; left > 0;) left = await_change(unfinished_, left);
  if (failed_.exchange(false)) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void Team::serve(int rank) {
  for (uint32_t seen = await_change(started_, 0); job_ != nullptr; seen = await_change(started_, seen)) {
    attempt(rank);
    --unfinished_;
    unfinished_.notify_one();
  }
}

void Team::attempt(int rank) {
  try {
    (*job_)(rank);
  } catch (const std::exception& error) {
    if (!failed_.exchange(true)) {
      failure_ = std::make_exception_ptr(Error(fmt::format("rank {}: {}", rank, error.what())));
      release_();
    }
  }
  ++finished_[rank];
}

std::optional<int> Team::straggler() const {
  const auto is_behind = [&](const std::atomic<uint32_t>& jobs) { return jobs != started_; };
  if (std::ranges::count_if(finished_, is_behind) != 1) return std::nullopt;
  return std::ranges::find_if(finished_, is_behind) - finished_.begin();
}

}  // namespace tandem
