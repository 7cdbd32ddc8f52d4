#pragma once

// How a warp of a GEMV gets every `hop`-th chunk of a panel. Loading starts in the constructor, and for_each() calls
// use(weights, place, load_inputs(place)) for each chunk in turn.

#include "backend/cuda/gemm/dequant.cuh"

namespace tandem::cuda {

// Two chunks wait in registers, or where a format is decoded straight from memory, are prefetched.
template <class F>
class RegisterFeed {
 public:
  static constexpr int kSharedBytes = 0;  // of a warp

  __device__ __forceinline__ RegisterFeed(const ChunkPlace& first, int hop, std::byte* /*shared*/)
      : at_(first), hop_(hop) {
    load(even_, ahead(0));
    load(odd_, ahead(1));
  }

  template <class Load, class Use>
  __device__ __forceinline__ void for_each(const Load& load_inputs, const Use& use) {
    const auto take_turn = [&](Chunk<F>& weights) {
      if (!at_.has_block(0)) return false;
      use(weights, at_, load_inputs(at_));
      load(weights, ahead(2));
      at_.index += hop_;
      return true;
    };
    while (take_turn(even_) && take_turn(odd_)) continue;
  }

 private:
  __device__ __forceinline__ ChunkPlace ahead(int hops) const {
    return {at_.shape, at_.panel, at_.index + hops * hop_};
  }

  ChunkPlace at_;
  int hop_;
  Chunk<F> even_;
  Chunk<F> odd_;
};

// Two chunks wait in shared memory. That takes longer to start, but fewer registers and instructions. A deeper ring is
// slower.
template <class F>
class RingFeed {
  static constexpr int kBytes = kChunkBytes<F>;
  static constexpr int kStages = 2;

 public:
  static constexpr int kSharedBytes = kStages * kBytes;

  __device__ __forceinline__ RingFeed(const ChunkPlace& first, int hop, std::byte* shared)
      : at_(first),
        hop_(hop),
        ring_(shared),
        source_(first.panel + (first.index * kBytes + 16 * lane_index())),
        left_(static_cast<int>(F::trailer_offset(first.shape.blocks())) - first.index * kBytes - 16 * lane_index()) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) copy_next(stage * kBytes);
    if (at_.has_block(0)) ahead_.load_all_trailing(at_);
  }

  template <class Load, class Use>
  __device__ __forceinline__ void for_each(const Load& load_inputs, const Use& use) {
#pragma unroll 1
    for (int stage = 0; at_.has_block(0); at_.index += hop_) {
      const auto inputs = load_inputs(at_);
      Chunk<F> weights;
      weights.take_trailing(ahead_);
      await_copy_groups<kStages - 1>();
      __syncwarp();
      weights.read_copy(ring_ + stage);
      __syncwarp();
      copy_next(stage);
      stage = stage + kBytes == kSharedBytes ? 0 : stage + kBytes;
      // NVFP4's one trailing scale is the whole row's.
      const int last = (at_.shape.columns - 1) / kChunkColumns;
      if (!std::same_as<F, Nvfp4Format>) ahead_.load_all_trailing({at_.shape, at_.panel, min(at_.index + hop_, last)});
      use(weights, at_, inputs);
    }
    await_copies();
  }

 private:
  // Beyond the panel's codes it reads nothing, and writes zeros.
  __device__ __forceinline__ void copy_next(int stage) {
#pragma unroll
    for (int start = 0; start < kBytes; start += 16 * kWarp) {
      copy_async_if(start + 16 * kWarp <= kBytes || start + 16 * lane_index() < kBytes,
                    ring_ + stage + start + 16 * lane_index(), source_ + start, start < left_);
    }
    end_copy_group();
    source_ += hop_ * kBytes;
    left_ -= hop_ * kBytes;
  }

  ChunkPlace at_;
  int hop_;
  std::byte* ring_;
  const std::byte* source_;  // of this lane's next copy
  int left_;                 // bytes from there on
  Chunk<F> ahead_;           // only its trailing scales
};

}  // namespace tandem::cuda
