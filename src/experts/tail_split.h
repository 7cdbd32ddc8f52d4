#pragma once

#include <array>
#include <vector>

#include "experts/store.h"

namespace tandem {

// Shares a decode step's misses between the CPU and the GPU, by cutting each missed expert along its width. The CPU
// computes the first part, the front, while a kernel fetches the rest, the tail, for the GPU. The load stays even when
// a layer has a single miss, and the host need not tell the GPU anything, so the step can be a graph.
//
// At level n the tail is about n / kTopLevel of the width. The split owns the shapes for every level, and the GPU's
// table of fetched tails. It borrows the staging memory that they are fetched to.
class TailSplit {
 public:
  static constexpr int kTopLevel = 8;

  // `staging` is GPU memory that is free during decode steps.
  TailSplit(const ExpertStore& store, Backend& gpu, std::span<std::byte> staging);

  // The highest level whose tails fit the staging memory in a step of this many tokens.
  [[nodiscard]] int highest_level(int tokens) const;

  void start_fetch(int layer, int level, const Pick* picks, int tokens);
  void add_tails(int layer, int level, Rows x, const Pick* picks, Rows out);
  // The CPU's part.
  [[nodiscard]] ExpertTable fronts(int layer, int level) const;

 private:
  struct Cut {
    std::vector<ExpertSlice> fronts;  // shapes, by slice
    std::vector<ExpertSlice> tails;
    size_t tail_bytes = 0;
  };

  const ExpertStore& store_;
  Backend& gpu_;
  std::span<std::byte> staging_;
  Array<ExpertSlice> fetched_;
  std::vector<std::array<Cut, kTopLevel + 1>> cuts_;  // by layer and level
};

}  // namespace tandem
