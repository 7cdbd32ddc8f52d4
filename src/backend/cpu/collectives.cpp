#include "backend/cpu/collectives.h"

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "base/spin.h"

namespace tandem {
namespace {

// An all-reduce between threads of one process. Ranks read and write each other's buffers directly, between two
// barriers, so it owns no copy of the values.
class CpuCollectives final : public Collectives {
 public:
  explicit CpuCollectives(int ranks) : members_(ranks) {}

  [[nodiscard]] std::string description() const override { return "shared memory"; }

  // Each rank adds up one part of the values, and writes that part to every rank.
  void all_reduce(int rank, float* values, size_t count) override {
    members_[rank].values = values;
    meet(rank);
    const size_t first = count * rank / members_.size();
    const size_t end = count * (rank + 1) / members_.size();
    float* sums = members_[0].values;
    for (size_t other = 1; other < members_.size(); ++other) {
      std::transform(sums + first, sums + end, members_[other].values + first, sums + first, std::plus{});
    }
    for (size_t other = 1; other < members_.size(); ++other) {
      std::copy(sums + first, sums + end, members_[other].values + first);
    }
    meet(rank);
  }

  void abort() override {
    aborted_ = true;
    announce();
  }

  [[nodiscard]] std::optional<int> straggler() const override {
    return furthest_behind(static_cast<int>(members_.size()), [&](int rank) { return members_[rank].meetings.load(); });
  }

 private:
  struct alignas(128) Member {
    float* values = nullptr;
    std::atomic<uint64_t> meetings{0};
  };

  void announce() {
    ++news_;
    news_.notify_all();
  }

  // A barrier, which throws after abort().
  void meet(int rank) {
    const uint64_t meeting = ++members_[rank].meetings;
    announce();
    const auto has_come = [&](const Member& member) { return member.meetings >= meeting; };
    for (uint32_t seen = news_; !std::ranges::all_of(members_, has_come); seen = await_change(news_, seen)) {
      if (aborted_) fail("another rank has failed");
    }
  }

  std::vector<Member> members_;
  std::atomic<uint32_t> news_{0};
  std::atomic<bool> aborted_{false};
};

}  // namespace

std::unique_ptr<Collectives> make_cpu_collectives(int ranks) { return std::make_unique<CpuCollectives>(ranks); }

}  // namespace tandem
