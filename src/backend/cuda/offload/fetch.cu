// Copies the tails of missed experts out of pinned RAM. A few blocks are enough to fill the PCIe link.

#include "backend/cuda/device.cuh"

namespace tandem::cuda {
namespace {

constexpr int kBlocks = 12;
constexpr int kLoadsInFlight = 4;

// A TailFetch for a run of slices that have the same shape.
struct SliceFetch {
  ExpertTable on_gpu;
  const ExpertSlice* in_ram;
  const Pick* picks;
  int pick_count;
  int slice;  // the first; grid y runs over those of its shape
  ExpertSlice tail;
  std::byte* staging;  // this slice's part of the first expert's room
  size_t room_bytes;   // of each expert
  ExpertSlice* fetched;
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

// Copies the tail of every picked expert that the GPU lacks from pinned RAM to `staging`, and writes the table
// `fetched` that points there. A kernel does this, and not the copy engine, because only the GPU knows the picks while
// a graph runs. Every block works out the same list of misses, with a thread for each pick. The blocks of grid x then
// share the copying of each tail.
__global__ void __launch_bounds__(kMaxFetchedPicks) fetch_kernel(const __grid_constant__ SliceFetch fetch) {
  __shared__ int first_pick[kMaxExperts];
  __shared__ int missed[kMaxFetchedPicks];
  const int slices = fetch.on_gpu.slice_count;
  const int slice = fetch.slice + blockIdx.y;
  std::byte* staging = fetch.staging + blockIdx.y * fetch.tail.bytes();
  const int expert = threadIdx.x < fetch.pick_count ? fetch.picks[threadIdx.x].expert : -1;
  for (int i = threadIdx.x; i < fetch.on_gpu.experts; i += blockDim.x) {
    first_pick[i] = kMaxFetchedPicks;
    if (blockIdx.x == 0) fetch.fetched[i * slices + slice].gate.data = nullptr;
  }
  __syncthreads();
  const bool misses =
      expert >= 0 && !fetch.on_gpu.slices[expert * slices].present() && fetch.in_ram[expert * slices].present();
  if (misses) atomicMin(&first_pick[expert], threadIdx.x);
  __syncthreads();
  const bool mine = misses && first_pick[expert] == threadIdx.x;
  uint32_t count;
  const uint32_t place = block_prefix_sum(mine, count);
  if (mine) missed[place] = expert;
  if (mine && blockIdx.x == 0) {
    fetch.fetched[expert * slices + slice] = fetch.tail.at(staging + place * fetch.room_bytes);
  }
  __syncthreads();

  const uint32_t stride = gridDim.x * kMaxFetchedPicks * sizeof(uint4);
  const uint32_t bytes = fetch.tail.bytes();
  for (uint32_t miss = 0; miss < count; ++miss) {
    const ExpertSlice whole = fetch.in_ram[missed[miss] * slices + slice];
    std::byte* room = staging + miss * fetch.room_bytes;
    for (uint32_t first = (blockIdx.x * blockDim.x + threadIdx.x) * sizeof(uint4); first < bytes;
         first += kLoadsInFlight * stride) {
      uint4 values[kLoadsInFlight];
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        const uint32_t offset = first + i * stride;
        if (offset < bytes) values[i] = __ldcs(reinterpret_cast<const uint4*>(source_of(whole, fetch.tail, offset)));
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
  require(fetch.pick_count <= kMaxFetchedPicks, "a fetch has a thread for each pick");
  SliceFetch part{fetch.on_gpu, fetch.in_ram, fetch.picks, fetch.pick_count, 0, {}, fetch.staging, 0, fetch.fetched};
  for (int slice = 0; slice < fetch.on_gpu.slice_count; ++slice) part.room_bytes += fetch.tails[slice].bytes();
  while (part.slice < fetch.on_gpu.slice_count) {
    const int alike = count_alike(fetch.tails + part.slice, fetch.on_gpu.slice_count - part.slice);
    part.tail = fetch.tails[part.slice];
    launch("fetching experts", fetch_kernel, queue, dim3(ceil_div(kBlocks, alike), alike), kMaxFetchedPicks, 0, part);
    part.staging += alike * part.tail.bytes();
    part.slice += alike;
  }
}

}  // namespace tandem::cuda
