#pragma once

#include <array>
#include <vector>

#include "experts/split_tuner.h"
#include "experts/store.h"

namespace tandem {

// A missed expert's tail that a step has left in GPU memory.
struct StagedTail {
  const std::byte* address = nullptr;   // null for none
  const ExpertSlice* shapes = nullptr;  // by slice, one after the other
};

// Shares a short step's misses between the CPU and the GPU, by cutting each missed expert along its width. The CPU
// computes the first part, the front, while a kernel fetches the rest, the tail, for the GPU. The load stays even when
// a layer has a single miss, and the host need not tell the GPU anything, so the step can be a graph.
//
// The split owns the shapes for every level, and the GPU's table of fetched tails. It borrows the staging memory that
// they are fetched to. If that has room for several layers' tails, the layers take turns, so that the cache can still
// find them at the step's end. If it lacks room for one layer's, they come in several rounds.
class TailSplit {
 public:
  // One layer of a step.
  struct Job {
    int layer;
    SplitChoice choice;
    int tokens;
    const Pick* guesses;  // [tokens, picks] on the GPU, or null
  };

  // `staging` is GPU memory that is free during short steps, for at least one expert.
  TailSplit(const ExpertStore& store, Backend& gpu, std::span<std::byte> staging);

  // These two follow H2dLink::mark_fetch().
  void fetch_guessed(const Job& job);
  void start_fetch(const Job& job, const Pick* picks);
  void add_tails(const Job& job, Rows x, const Pick* picks, Rows out);
  // The CPU's part.
  [[nodiscard]] ExpertTable fronts(const Job& job) const;
  // Of the miss that is first picked at index `pick`, when the step's last layer is under way. `guessed` is the guessed
  // misses, in order.
  [[nodiscard]] StagedTail find_tail(const Job& job, int expert, int pick, std::span<const int> guessed) const;

 private:
  struct Cut {
    std::vector<ExpertSlice> fronts;  // shapes, by slice
    std::vector<ExpertSlice> tails;
    size_t tail_bytes = 0;
  };

  [[nodiscard]] const Cut& cut_of(const Job& job) const { return cuts_[job.layer][job.choice.level]; }
  // How many layers have room at once, with a place for each guessed tail and each pick.
  [[nodiscard]] int layers_with_room(const Job& job) const;
  [[nodiscard]] size_t layer_bytes(const Job& job) const;
  // Of the first round.
  [[nodiscard]] TailFetch fetch_of(const Job& job, const Pick* picks) const;

  const ExpertStore& store_;
  Backend& gpu_;
  std::span<std::byte> staging_;
  Array<ExpertSlice> fetched_;
  std::vector<std::array<Cut, SplitChoice::kTopLevel + 1>> cuts_;  // by layer and level
  int most_picks_ = 0;                                             // of a token, in any layer
  std::array<size_t, SplitChoice::kTopLevel + 1> most_tail_bytes_{};
};

}  // namespace tandem
