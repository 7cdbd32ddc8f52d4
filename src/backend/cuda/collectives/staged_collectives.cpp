#include <atomic>

#include "backend/cuda/collectives/collectives.h"
#include "backend/cuda/collectives/staged_sum.h"

namespace tandem::cuda {
namespace {

// The all-reduce of `--collectives host`. It owns the pinned buffers in which ranks post their parts. A sum is one
// kernel and needs nothing from the host, so it can be part of a graph.
class StagedCollectives final : public Collectives {
 public:
  explicit StagedCollectives(std::span<QueuedBackend* const> ranks)
      : posts_{ranks[0]->allocate_mapped(ranks.size() * kSumBlocks * sizeof(SumPost))},
        aborted_{ranks[0]->allocate_mapped(sizeof(unsigned))} {
    for (QueuedBackend* rank : ranks)
      members_.push_back({rank->queue(), {rank->allocate(kSumBlocks * sizeof(uint64_t))}});
  }

  [[nodiscard]] std::string description() const override { return "pinned RAM"; }

  void all_reduce(int rank, float* values, size_t count) override {
    const Member& member = members_[rank];
    sum_through_host(member.queue, {posts_.get(), aborted_.get(), member.rounds.get(), rank, ranks()}, values, count);
  }

  void abort() override { std::atomic_ref(*aborted_.get()).store(1); }

  [[nodiscard]] std::optional<int> straggler() const override {
    return furthest_behind(ranks(),
                           [&](size_t rank) { return std::atomic_ref(posts_.get()[rank * kSumBlocks].round).load(); });
  }

 private:
  struct Member {
    Queue queue;
    Array<uint64_t> rounds;
  };

  [[nodiscard]] int ranks() const { return static_cast<int>(members_.size()); }

  Array<SumPost> posts_;
  Array<unsigned> aborted_;
  std::vector<Member> members_;
};

}  // namespace

std::unique_ptr<Collectives> make_staged_collectives(std::span<QueuedBackend* const> ranks) {
  return std::make_unique<StagedCollectives>(ranks);
}

}  // namespace tandem::cuda
