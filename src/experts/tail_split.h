#pragma once

#include <array>
#include <vector>

#include "experts/store.h"

namespace tandem {

// How a decode step shares its misses: the CPU computes the head of each missed expert's width while the GPU fetches
// and computes the tail. That stays even when a layer has a single miss, and the GPU needs no word from the host.
// At level n the tail is about n / kTopLevel of the width.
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
  [[nodiscard]] ExpertTable heads(int layer, int level) const;

 private:
  struct Cut {
    std::vector<ExpertSlice> heads;  // shapes, by slice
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
