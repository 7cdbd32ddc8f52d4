// Copies the tails of missed experts out of pinned RAM. A few blocks are enough to fill the PCIe link.

#include "backend/cuda/device.cuh"

namespace tandem::cuda {
namespace {

constexpr int kBlocks = 12;
constexpr int kThreads = 512;
constexpr int kLoadsInFlight = 4;
constexpr int kUnpicked = INT32_MAX;

// A run of a TailFetch's slices that have the same shape.
struct SliceFetch {
  int slice;  // the first; grid y runs over those of its shape
  ExpertSlice tail;
  std::byte* staging;  // this slice's part of the first place
  size_t place_bytes;
};

// Where byte `offset` of a packed tail lies in its slice. A tail is the last panels of gate and of up, and the end of
// each of down's panels.
__device__ const std::byte* source_of(const ExpertSlice& whole, const ExpertSlice& tail, uint32_t offset) {
  if (offset < tail.gate.bytes()) return whole.gate.data + whole.gate.bytes() - tail.gate.bytes() + offset;
  offset -= tail.gate.bytes();
  if (offset < tail.up.bytes()) return whole.up.data + whole.up.bytes() - tail.up.bytes() + offset;
  offset -= tail.up.bytes();
  return whole.down.panel(offset / tail.down.panel_bytes + 1) - tail.down.panel_bytes + offset % tail.down.panel_bytes;
}

// Copies the tails that `fetch` asks for from pinned RAM to its staging memory, and writes the table that points there.
// A kernel does this, and not the copy engine, because only the GPU knows the picks while a graph runs. Every block
// works out the same list. The blocks of grid x then share the copying of each tail.
__global__ void __launch_bounds__(kThreads)
    fetch_kernel(const __grid_constant__ TailFetch fetch, const __grid_constant__ SliceFetch part) {
  __shared__ int place_of[kMaxExperts];
  __shared__ bool misses[kMaxExperts];
  __shared__ int guessed[kMaxGuesses];
  __shared__ int wanted[kMaxExperts];
  __shared__ int guessed_count;
  const int slices = fetch.on_gpu.slice_count;
  const int slice = part.slice + blockIdx.y;
  const int experts = fetch.on_gpu.experts;
  const bool by_id = fetch.end_expert > fetch.first_expert;
  std::byte* staging = part.staging + blockIdx.y * part.tail.bytes();
  if (threadIdx.x < fetch.guess_count) guessed[threadIdx.x] = fetch.guesses[threadIdx.x].expert;
  const int own_pick = threadIdx.x < fetch.pick_count ? fetch.picks[threadIdx.x].expert : -1;
  for (int expert = threadIdx.x; expert < experts; expert += kThreads) {
    place_of[expert] = kUnpicked;
    misses[expert] = !fetch.on_gpu.slices[expert * slices].present() & fetch.in_ram[expert * slices].present() &
                     (!by_id || (expert >= fetch.first_expert && expert < fetch.end_expert));
  }
  __syncthreads();
  for (int i = threadIdx.x; i < fetch.pick_count; i += kThreads) {
    const int expert = i < kThreads ? own_pick : fetch.picks[i].expert;
    if (misses[expert]) atomicMin(&place_of[expert], by_id ? expert - fetch.first_expert : fetch.guessed_tails + i);
  }
  __syncthreads();
  if (threadIdx.x == 0) {
    int taken = 0;
    for (int i = 0; i < fetch.guess_count && taken < fetch.guessed_tails; ++i) {
      const int expert = guessed[i];
      if (!misses[expert]) continue;
      misses[expert] = false;
      if (fetch.pick_count == 0 || place_of[expert] != kUnpicked) place_of[expert] = taken;
      guessed[taken++] = expert;
    }
    guessed_count = taken;
  }
  __syncthreads();

  uint32_t count = 0;
  for (int first = 0; fetch.pick_count > 0 && first < experts; first += kThreads) {
    const int expert = first + threadIdx.x;
    const bool picked = expert < experts && place_of[expert] != kUnpicked;
    if (expert < experts && blockIdx.x == 0) {
      fetch.fetched[expert * slices + slice] =
          picked ? part.tail.at(staging + place_of[expert] * part.place_bytes) : ExpertSlice{};
    }
    uint32_t more;
    const uint32_t before = block_prefix_sum(picked && misses[expert], more);
    if (picked && misses[expert]) wanted[count + before] = expert;
    count += more;
  }
  __syncthreads();
  const int* list = fetch.pick_count > 0 ? wanted : guessed;
  if (fetch.pick_count == 0) count = guessed_count;

  const uint32_t stride = gridDim.x * kThreads * sizeof(uint4);
  const uint32_t bytes = part.tail.bytes();
  for (uint32_t miss = 0; miss < count; ++miss) {
    const ExpertSlice whole = fetch.in_ram[list[miss] * slices + slice];
    std::byte* room = staging + place_of[list[miss]] * part.place_bytes;
    for (uint32_t first = (blockIdx.x * blockDim.x + threadIdx.x) * sizeof(uint4); first < bytes;
         first += kLoadsInFlight * stride) {
      uint4 values[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const uint32_t offset = first + i * stride;
        if (offset < bytes) values[i] = __ldcs(reinterpret_cast<const uint4*>(source_of(whole, part.tail, offset)));
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (first + i * stride < bytes) *reinterpret_cast<uint4*>(room + first + i * stride) = values[i];
      }
    }
  }
}

}  // namespace

void fetch_tails(Queue queue, const TailFetch& fetch) {
  require(fetch.guess_count <= kMaxGuesses, "a fetch has room for its guesses");
  SliceFetch part{0, {}, fetch.staging, 0};
  for (int slice = 0; slice < fetch.on_gpu.slice_count; ++slice) part.place_bytes += fetch.tails[slice].bytes();
  while (part.slice < fetch.on_gpu.slice_count) {
    const int alike = count_alike(fetch.tails + part.slice, fetch.on_gpu.slice_count - part.slice);
    part.tail = fetch.tails[part.slice];
    launch("fetching experts", fetch_kernel, queue, dim3(ceil_div(kBlocks, alike), alike), kThreads, 0, fetch, part);
    part.staging += alike * part.tail.bytes();
    part.slice += alike;
  }
}

}  // namespace tandem::cuda
