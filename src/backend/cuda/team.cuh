#pragma once

// Several blocks that share one long row. They wait for each other inside a kernel, which costs less than a kernel for
// each pass.

#include "backend/cuda/device.cuh"

namespace tandem::cuda {

inline constexpr int kDigits = 256;
inline constexpr int kMostDigitPasses = 8;

// A team's words in GPU memory. They start as zeros.
struct TeamBoard {
  alignas(128) unsigned arrivals;
  alignas(128) unsigned long long posts[2][kMostTeamBlocks];
  unsigned bins[kMostDigitPasses][kDigits];
};
static_assert(sizeof(TeamBoard) <= kTeamBytes);

// The teams of a launch: grid x runs over a team's blocks, and y over rows.
struct Teams {
  TeamBoard* boards = nullptr;
  int size = 1;

  // All blocks must run at once, even beside another rank's on the same GPU, so they take half of it at most.
  static Teams take(Queue& queue, int rows, int width) {
    constexpr int kLeastColumns = 4096;
    const int size = lesser(lesser(queue.multiprocessors / 2 / rows, width / kLeastColumns), kMostTeamBlocks);
    if (size < 2) return {};
    const Rows words = queue.take_rows(rows, sizeof(TeamBoard) / sizeof(float));
    clear(queue, words);
    return {reinterpret_cast<TeamBoard*>(words.data), size};
  }
};

// Every thread of every block of the team must make the same calls.
class Team {
 public:
  // A block on its own.
  Team() = default;
  __device__ explicit Team(const Teams& teams)
      : board_(teams.boards + blockIdx.y), size_(teams.size), rank_(blockIdx.x) {}

  [[nodiscard]] __device__ int size() const { return size_; }
  [[nodiscard]] __device__ int rank() const { return rank_; }
  // Where the part of a row starts that the block of this rank takes. Parts are multiples of 32.
  [[nodiscard]] __device__ int start_of(int rank, int count) const {
    return min(rank * round_up(ceil_div(count, size_), kWarp), count);
  }

  // Afterwards each block sees what the others have written.
  __device__ __forceinline__ void sync() {
    __syncthreads();
    if (size_ == 1) return;
    expected_ += size_;
    if (threadIdx.x == 0) {
      asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(&board_->arrivals) : "memory");
      for (unsigned seen = 0; seen < expected_;)
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(&board_->arrivals) : "memory");
    }
    __syncthreads();
  }

  // Lane i of each warp gets the value of block i's first thread, or zero beyond the team.
  template <class T>
  __device__ __forceinline__ T gather(T value) {
    if (size_ == 1) return lane_index() == 0 ? value : T{};
    T* posts = reinterpret_cast<T*>(board_->posts[gathers_++ % 2]);
    if (threadIdx.x == 0) posts[rank_] = value;
    sync();
    return lane_index() < size_ ? __ldcg(posts + lane_index()) : T{};
  }

  // Zero must be neutral for `op`.
  template <class T, class Op>
  __device__ __forceinline__ T reduce(T value, Op op) {
    return warp_reduce(gather(block_reduce(value, op)), op);
  }

  // Each of a block's first kDigits threads brings a bin, and gets the team's sum of it.
  __device__ __forceinline__ unsigned add_bins(unsigned own) {
    if (size_ == 1) return own;
    unsigned* bin = board_->bins[passes_++] + threadIdx.x % kDigits;
    if (own != 0) atomicAdd(bin, own);
    sync();
    return threadIdx.x < kDigits ? __ldcg(bin) : 0;
  }

 private:
  TeamBoard* board_ = nullptr;
  int size_ = 1;
  int rank_ = 0;
  unsigned expected_ = 0;
  int gathers_ = 0;
  int passes_ = 0;
};

}  // namespace tandem::cuda
