// Wherever the experts run, the sums are those of the reference kernels over the same weights in RAM.

#include "experts/dispatch.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <random>
#include <utility>

#include "backend/cpu/cpu_backend.h"
#include "checkpoint/dummy.h"
#include "support/gpu.h"
#include "support/workers.h"
#include "weights/published.h"

namespace tandem {
namespace {

constexpr int kLayers = 2;
constexpr int kExperts = 100;
constexpr int kPicks = 3;
constexpr int kHidden = 384;
constexpr int kWidth = 1056;  // ends in a part of a scale's span
constexpr int kMostTokens = 150;

struct Placement {
  Storage storage{Format::kMxfp4};
  int slices = 1;
  int gpu_only = 0;
  DispatchOptions options;
  int width = kWidth;
  int on_disk = 0;
};

class Rig {
 public:
  explicit Rig(const Placement& placement)
      : pool_(test::few_workers(4)), store_(Workers(placement.slices, {0, {0}})), plain_store_({}) {
    for (int index = 0; index < kLayers; ++index) {
      ExpertLayer layer{.picks = kPicks};
      for (int expert = 0; expert < kExperts; ++expert) {
        const auto find = [&](const char* name, int rows, int columns) {
          return find_matrix(*checkpoint_, std::to_string(index * kExperts + expert) + name, rows, columns,
                             placement.storage);
        };
        layer.experts.push_back({find("g", placement.width, kHidden), find("u", placement.width, kHidden),
                                 find("d", kHidden, placement.width)});
      }
      store_.add_layer(layer);
      plain_store_.add_layer(layer);
    }
    gpu_->reserve({.tokens = kMostTokens,
                   .hidden = kHidden,
                   .picks = kPicks,
                   .expert_width = placement.width,
                   .expert_slices = placement.slices});
    store_.place(gpu_.get(), {placement.gpu_only, placement.on_disk});
    plain_store_.place(nullptr, {});
    DispatchOptions options = placement.options;
    const size_t cache_bytes = options.cache_slots * store_.largest_expert_bytes();
    cache_memory_ = gpu_->allocate(cache_bytes);
    options.cache_memory = {{cache_memory_.get(), cache_bytes}};
    dispatch.emplace(store_, *gpu_, *cpu_, options);
    std::vector<LoadJob> jobs;
    store_.add_load_jobs(jobs);
    plain_store_.add_load_jobs(jobs);
    Loading loading;
    loading.add(jobs);
    loading.run(pool_, jobs);
    unpinned_bytes = dispatch->pin_experts(pool_);
    dispatch->prepare(pool_);
  }

  // Picks among `spread` experts from `first` on.
  void step(int tokens, bool decoding, int first = 0, int spread = kExperts) {
    const size_t values = static_cast<size_t>(tokens) * kHidden;
    const Rows x{x_.get(), tokens, kHidden, kHidden};
    std::generate_n(x.data, values, [&] { return std::normal_distribution<float>()(random_); });
    std::generate_n(picks_.get(), tokens * kPicks,
                    [&] { return Pick{static_cast<int>((first + random_() % spread) % kExperts), 1}; });
    for (int i = 0; i < tokens * kPicks; ++i) {
      const bool right = std::bernoulli_distribution(right_guesses)(random_);
      // Wrong ones are beyond the picks, wherever those are among a few experts.
      guesses_.get()[i] = {right ? picks_.get()[i].expert : static_cast<int>((first + 50 + random_() % 9) % kExperts)};
    }
    ExpertStep shape{tokens};
    for (int row = 0; decoding && row < std::min(tokens, teaching_rows); ++row) shape.decoding.set(row);
    const SplitChoice choice = dispatch->choose(shape);
    dispatch->begin_step(shape, choice);
    const auto issue = [&] {
      for (int layer = 0; layer < kLayers; ++layer) {
        const Rows out{out_.get() + layer * values, tokens, kHidden, kHidden};
        gpu_->mark(Branch::kGuess);
        if (dispatch->wants_guesses(layer)) gpu_->fork(Branch::kGuess, [&] { dispatch->guess(layer, guesses_.get()); });
        gpu_->clear(out);
        gpu_->join(Branch::kGuess);
        dispatch->fetch_guessed();
        dispatch->start(layer, x, picks_.get());
        dispatch->finish(layer, x, picks_.get(), out);
      }
    };
    if (decoding) {
      gpu_->run_repeatable(tokens * SplitChoice::kCount + choice.index(), issue, [&] { dispatch->update_cache(); });
    } else {
      gpu_->run(issue);
    }
    dispatch->end_step();
    // The next step follows at once, while the cache's uploads are under way. The sums are checked later.
    unchecked_.push_back({{x.data, x.data + values},
                          {picks_.get(), picks_.get() + tokens * kPicks},
                          {out_.get(), out_.get() + kLayers * values}});
  }

  // The worst relative error of any token in any layer, over the steps since the last call.
  double error() {
    double worst = 0;
    for (Record& record : std::exchange(unchecked_, {})) {
      const int tokens = static_cast<int>(record.x.size()) / kHidden;
      std::vector<float> expected(record.out.size());
      for (int layer = 0; layer < kLayers; ++layer) {
        reference_->add_experts(plain_store_.ram_table(layer), {record.x.data(), tokens, kHidden, kHidden},
                                record.picks.data(), {&expected[layer * record.x.size()], tokens, kHidden, kHidden});
      }
      for (size_t row = 0; row < expected.size(); row += kHidden) {
        double error = 0;
        double size = 0;
        for (size_t i = row; i < row + kHidden; ++i) {
          error += std::pow(record.out[i] - expected[i], 2);
          size += std::pow(expected[i], 2);
        }
        worst = std::isnan(error) ? INFINITY : std::max(worst, std::sqrt(error / size));
      }
    }
    return worst;
  }

  // Takes these slots from the cache, and fills them with what no expert is.
  std::vector<std::span<std::byte>> spoil_slots(int first, int count) {
    const size_t bytes = store_.largest_expert_bytes();
    std::vector memory{std::span(cache_memory_.get() + first * bytes, count * bytes)};
    dispatch->cache()->withdraw(memory);
    gpu_->fill(memory[0].data(), memory[0].size(),
               [&](std::byte* staged) { std::fill_n(staged, memory[0].size(), std::byte{0xff}); });
    return memory;
  }

  // Of all experts that some steps pick, the share that the GPU or RAM lacked.
  std::pair<double, double> missed_and_read(int first, int spread) {
    const ExpertTraffic before = dispatch->traffic();
    for (int index = 0; index < 20; ++index) step(1, true, first, spread);
    ExpertTraffic own = dispatch->traffic();
    own.add(before, -1);
    return {own.missed_bytes / own.used_bytes, own.disk_bytes / own.used_bytes};
  }

  [[nodiscard]] double share_by_pcie() const {
    return 1 - static_cast<double>(cpu_->expert_bytes_used()) / dispatch->traffic().missed_bytes;
  }

 private:
  struct Record {
    std::vector<float> x;
    std::vector<Pick> picks;
    std::vector<float> out;
  };

  ThreadPool pool_;
  std::unique_ptr<Backend> cpu_ = make_cpu_backend(pool_, cpu::choose_kernels("auto"));
  std::unique_ptr<Backend> reference_ = make_cpu_backend(pool_, cpu::kReferenceKernels);
  std::unique_ptr<Backend> gpu_ = test::make_test_gpu({.wait_seconds = 60});
  std::unique_ptr<Checkpoint> checkpoint_ = make_dummy_checkpoint();
  ExpertStore store_;
  ExpertStore plain_store_;
  Buffer cache_memory_;
  Array<float> x_{gpu_->allocate_mapped(sizeof(float) * kMostTokens * kHidden)};
  Array<float> out_{gpu_->allocate_mapped(sizeof(float) * kLayers * kMostTokens * kHidden)};
  Array<Pick> picks_{gpu_->allocate_mapped(sizeof(Pick) * kMostTokens * kPicks)};
  Array<Pick> guesses_{gpu_->allocate_mapped(sizeof(Pick) * kMostTokens * kPicks)};
  std::mt19937 random_{11};
  std::vector<Record> unchecked_;

 public:
  double right_guesses = 0.7;
  int teaching_rows = kShortStepRows;
  size_t unpinned_bytes = 0;
  std::optional<ExpertDispatch> dispatch;  // goes first, as it refers to the rest
};

// Twice the error of two roundings to 8 bits. A lost or wrong eighth of one expert in three is 20%.
constexpr double kTolerance = 0.025;

class Dispatch : public testing::Test {
 protected:
  void SetUp() override {
    if (const auto obstacle = gpu_obstacle()) GTEST_SKIP() << *obstacle;
  }
};

TEST_F(Dispatch, EverySplitOfEveryFormatAgrees) {
  constexpr Storage kStorages[] = {{Format::kBf16},     {Format::kFp8},     {Format::kMxfp4}, {Format::kNvfp4},
                                   {Format::kInt4, 96}, {Format::kFp8Rows}, {Format::kInt4},  {Format::kInt4, 0}};
  for (int level = 0; level <= SplitChoice::kTopLevel; ++level) {
    const double share = 1.0 * level / SplitChoice::kTopLevel;
    const Placement placement{
        kStorages[level % std::size(kStorages)], 1 + level % 4, 20, {.cache_slots = 10, .pcie_share = share}};
    Rig rig(placement);
    for (const int tokens : {1, 1, 5, 1}) rig.step(tokens, true);
    EXPECT_NEAR(rig.share_by_pcie(), share, 0.125 * std::min(placement.slices, 2));
    for (const int tokens : {2, 33}) rig.step(tokens, false);
    EXPECT_NEAR(rig.share_by_pcie(), share, 0.125 * std::min(placement.slices, 2));
    EXPECT_LT(rig.error(), kTolerance) << "level " << level;
  }
}

TEST_F(Dispatch, LargeBatchesReuseLanesAndShipAhead) {
  for (const auto share : {std::optional<double>(), std::optional(1.0)}) {
    Rig rig({.options = {.pcie_share = share}});
    for (const int tokens : {kMostTokens, kMostTokens, 133, 134}) rig.step(tokens, false);
    rig.step(kMostTokens, false, 50, 5);  // what was shipped ahead is not needed
    rig.step(1, true);
    EXPECT_LT(rig.error(), kTolerance);
  }
}

// The rows of a step are as large as 11 of these experts.
TEST_F(Dispatch, RowsThatOutweighTheCpusShareStayOnTheGpu) {
  Rig rig({.width = 64});
  rig.step(kMostTokens, false, 0, 3);
  const double cpu_seconds = rig.dispatch->traffic().cpu_seconds;
  for (const int first : {0, 40}) rig.step(kMostTokens, false, first, 3);
  EXPECT_EQ(rig.dispatch->traffic().cpu_seconds, cpu_seconds);
  rig.step(kMostTokens, false);
  rig.step(1, true);
  EXPECT_GT(rig.dispatch->traffic().cpu_seconds, cpu_seconds);
  EXPECT_LT(rig.error(), kTolerance);
}

TEST_F(Dispatch, AThrashingCacheNeverServesAWrongSlot) {
  Rig rig({.gpu_only = 3, .options = {.cache_slots = 3}});
  for (int step = 0; step < 1500; ++step) {
    rig.step(1, true, step / 60 * 7, 4);
    if (step % 200 == 0) rig.step(9, false);
    if (step % 45 == 0) rig.dispatch->cache()->clear();
  }
  EXPECT_GT(rig.dispatch->cache()->admissions(), 120);
  EXPECT_LT(rig.error(), kTolerance);
}

// Twelve favourites and four slots: the rest must take the places of experts that reside on the GPU.
TEST_F(Dispatch, ExpertsThatResideOnTheGpuMakeWayForMorePopularOnes) {
  for (const int slices : {1, 2}) {
    Rig rig({.slices = slices, .gpu_only = 12, .options = {.cache_slots = 4, .pcie_share = 0.5}, .width = 256});
    for (const int first : {40, 70}) {
      for (int step = 0; step < 400; ++step) rig.step(1, true, first, 6);
      EXPECT_EQ(rig.missed_and_read(first, 6).first, 0) << slices << " slices";
      rig.step(33, false);
    }
    rig.dispatch->cache()->clear();
    EXPECT_EQ(rig.missed_and_read(0, 6).first, 0) << "the first ones are back";
    EXPECT_LT(rig.error(), kTolerance);
  }
}

TEST_F(Dispatch, TradesLoansAndTheDiskNeverServeAWrongExpert) {
  for (const int slices : {1, 2}) {
    Rig rig({.slices = slices,
             .gpu_only = 12,
             .options = {.cache_slots = 6, .pcie_share = 0.5, .guess_depth = 3, .disk_slots = 4},
             .width = slices * 128,
             .on_disk = 140});
    std::vector<std::span<std::byte>> lent;
    for (int step = 0; step < 500; ++step) {
      rig.step(1 + step % 3, true, std::min(step / 40, 7) * 17, step % 9 == 0 ? kExperts : 5);
      if (step % 300 == 0) rig.step(kMostTokens, false);
      if (step % 31 == 0) rig.dispatch->cache()->restore(std::exchange(lent, rig.spoil_slots(step % 4, step % 3 + 1)));
    }
    EXPECT_GT(rig.dispatch->cache()->trades(), 10);
    EXPECT_EQ(rig.missed_and_read(7 * 17, 5).second, 0) << "RAM has taken the favourites in";
    EXPECT_GT(rig.dispatch->traffic().disk_bytes, 0);
    EXPECT_LT(rig.error(), kTolerance) << slices << " slices";
  }
}

TEST_F(Dispatch, GuessesOfAnyDepthAndQualityChangeNoSum) {
  for (int depth = 0; depth <= SplitChoice::kMostDepth; ++depth) {
    Rig rig({.slices = 1 + depth % 3, .gpu_only = 4, .options = {.pcie_share = 0.375, .guess_depth = depth}});
    for (const double right : {1.0, 0.0, 0.5}) {
      rig.right_guesses = right;
      const ExpertTraffic before = rig.dispatch->traffic();
      for (const int tokens : {1, 1, 2, 1, 5, 1, 2}) rig.step(tokens, true, 0, 9);
      const double guesses = rig.dispatch->traffic().guesses - before.guesses;
      EXPECT_EQ(guesses, depth > 0 ? 13 * kPicks * kLayers : 0);
      EXPECT_NEAR(rig.dispatch->traffic().right_guesses - before.right_guesses, right * guesses,
                  right == 0.5 ? guesses / 3 : 0);
    }
    EXPECT_LT(rig.error(), kTolerance) << "depth " << depth;
  }
}

TEST_F(Dispatch, AnAdmittedExpertTakesItsTailFromTheStep) {
  for (const double share : {0.5, 1.0}) {
    Rig rig({.slices = 2, .options = {.cache_slots = 5, .pcie_share = share, .guess_depth = 3}});
    for (int step = 0; step < 600; ++step) {
      rig.step(1 + step % 2, true, step / 30 * 7, 4);
      if (step % 25 == 0) rig.dispatch->cache()->clear();
    }
    EXPECT_GT(rig.dispatch->cache()->spared_bytes(), 0);
    EXPECT_LT(rig.error(), kTolerance) << share;
  }
}

// These tails are more than the staging memory holds.
TEST_F(Dispatch, TheLargestShortStepFetchesInRounds) {
  Rig rig({{Format::kBf16}, 1, 0, {.pcie_share = 1}, 6144});
  rig.step(kShortStepRows, true);
  EXPECT_EQ(rig.share_by_pcie(), 1);
  EXPECT_LT(rig.error(), kTolerance);
}

TEST_F(Dispatch, APromptBesideAReplyDoesNotTeachTheCache) {
  Rig rig({.options = {.cache_slots = 20}});
  rig.dispatch->cache()->clear();
  rig.teaching_rows = 1;
  rig.step(100, true);
  EXPECT_GT(rig.dispatch->cache()->admissions(), 0);
  EXPECT_LE(rig.dispatch->cache()->admissions(), kLayers * kPicks);
  EXPECT_LT(rig.error(), kTolerance);
}

TEST_F(Dispatch, APrefillLeavesTheCacheAsDecodingMadeIt) {
  Rig rig({.options = {.cache_slots = kLayers * 4}});
  for (int step = 0; step < 100; ++step) rig.step(1, true, 60, 4);
  for (int step = 0; step < 10; ++step) rig.step(kMostTokens, false, 10, 8);
  const double missed = rig.dispatch->traffic().missed_bytes;
  for (int step = 0; step < 10; ++step) rig.step(1, true, 60, 4);
  EXPECT_EQ(rig.dispatch->traffic().missed_bytes, missed);
}

// Sets a fault of tests/machines/cuda_faults.cpp for as long as it lives.
class CudaFault {
 public:
  CudaFault(const char* variable, size_t value) : variable_(variable) {
    setenv(variable, std::to_string(value).c_str(), 1);
  }
  CudaFault(const CudaFault&) = delete;
  CudaFault& operator=(const CudaFault&) = delete;
  ~CudaFault() { unsetenv(variable_); }

 private:
  const char* variable_;
};

// A layer of these is 243 MB, and so two pinned pieces.
const Placement kTwoPieces{{Format::kBf16}, 1, 0, {.cache_slots = 4, .pcie_share = 0.5}};
// That share leaves the CPU five of the width's nine units of 128.
constexpr double kTailShare = (kWidth - 5.0 * 128) / kWidth;

// Streams, fetches and caches experts from all over both layers. Returns the share of a decode step that was fetched.
double use_every_pipe(Rig& rig) {
  rig.step(32, true, 40, 25);
  const double fetched = rig.share_by_pcie();
  for (const int tokens : {kMostTokens, 33}) rig.step(tokens, false);
  EXPECT_GT(rig.share_by_pcie(), 0.35);
  for (int step = 0; step < 60; ++step) rig.step(1, true, step / 20 * 45 + 5, 2);
  EXPECT_GT(rig.dispatch->cache()->admissions(), 0);
  EXPECT_LT(rig.error(), kTolerance);
  return fetched;
}

TEST_F(Dispatch, PinsInPiecesWhereOneCallIsLimited) {
  const CudaFault fault("FAULT_PINNED_CALL_BYTES", 150'000'000);
  Rig rig(kTwoPieces);
  EXPECT_EQ(rig.unpinned_bytes, 0);
  EXPECT_NEAR(use_every_pipe(rig), kTailShare, 0.01);
}

TEST_F(Dispatch, KernelsUseTheDevicesAddressOfEachPiece) {
  const CudaFault fault("FAULT_OTHER_POINTER", 1);
  Rig rig(kTwoPieces);
  EXPECT_EQ(rig.unpinned_bytes, 0);
  EXPECT_NEAR(use_every_pipe(rig), kTailShare, 0.01);
}

TEST_F(Dispatch, WhatCannotBePinnedIsStaged) {
  const CudaFault fault("FAULT_REGISTERED_RANGES", 3);
  Rig rig(kTwoPieces);
  EXPECT_GT(rig.unpinned_bytes, 0);
  EXPECT_NEAR(use_every_pipe(rig), kTailShare / 2, 0.05);  // in one layer of the two
}

TEST_F(Dispatch, AStagedExpertMayBeLargerThanAStagingBuffer) {
  const CudaFault fault("FAULT_REGISTERED_RANGES", 0);
  Rig rig({{Format::kBf16}, 1, 0, {.cache_slots = 4, .pcie_share = 1}, 4096});
  rig.step(9, false);
  EXPECT_EQ(rig.share_by_pcie(), 1);
  rig.step(1, true, 0, 2);
  EXPECT_LT(rig.error(), kTolerance);
}

}  // namespace
}  // namespace tandem
