#pragma once

#include "experts/cache.h"
#include "experts/disk_reader.h"

namespace tandem {

// The experts that neither the GPU nor RAM has room for. They are read when they are picked, guessed, or about to be
// needed by a prompt. RAM is then a second cache: one that decoding has read takes the place of a less popular one.
class DiskTier {
 public:
  // `memory` and `slots` are as for DiskReader. `cache` may be null. Without `popularity`, RAM keeps what it has.
  DiskTier(ExpertStore& store, ThreadPool& pool, Buffer memory, int slots, const ExpertCache* cache,
           const Popularity* popularity);

  // Before a step's first layer.
  void begin_step(int tokens, int layer);
  void guess(int layer, std::span<const int> guesses);
  // Starts on a layer's picks. `counts` is tokens by expert, and must stay until they are delivered.
  void start(int layer, const std::vector<int>& counts);
  // Has the CPU compute them, through a table for each few. With `teaches` they may stay in RAM.
  void deliver(bool teaches, const std::function<void(const ExpertTable&)>& compute);

  DiskReader& reader() { return reader_; }

 private:
  [[nodiscard]] std::vector<ExpertId> likely_in(int layer) const;
  void offer_to_ram(ExpertId id, const std::byte* packed);

  ExpertStore& store_;
  ThreadPool& pool_;
  const ExpertCache* cache_;
  const Popularity* popularity_;
  DiskReader reader_;
  int tokens_ = 0;
  int layer_ = 0;
  const std::vector<int>* counts_ = nullptr;
  std::vector<ExpertSlice> slices_;
};

}  // namespace tandem
