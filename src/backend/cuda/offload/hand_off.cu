#include "backend/cuda/offload/hand_off.h"

#include <algorithm>

#include "backend/cuda/device.cuh"

namespace tandem::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kMaxBlocks = 32;  // plenty to fill the PCIe link

int blocks_for(Rows rows) {
  return std::clamp<size_t>(ceil_div<size_t>(size_t{1} * rows.count * rows.width, 4 * kThreads), 1, kMaxBlocks);
}

template <class Body>
__device__ void for_each_vector(Rows rows, Body body) {
  const unsigned per_row = rows.width / 4;
#pragma unroll 1
  for (unsigned i = blockIdx.x * kThreads + threadIdx.x; i < rows.count * per_row; i += gridDim.x * kThreads) {
    body(i, reinterpret_cast<float4*>(rows.row(i / per_row))[i % per_row]);
  }
}

__device__ uint64_t nanoseconds() {
  uint64_t time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

__device__ uint64_t load_acquire(const uint64_t* word) {
  uint64_t value;
  asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

__global__ void guess_kernel(Mailbox mailbox, const Pick* guesses) {
  await_earlier_kernels();
  const uint64_t list = mailbox.counter->guess_lists + 1;
  static_cast<volatile uint64_t*>(mailbox.doorbell->guesses[list % 2])[threadIdx.x] =
      list * kMaxExperts + guesses[threadIdx.x].expert;
  __syncthreads();
  if (threadIdx.x == 0) mailbox.counter->guess_lists = list;
}

// Hands a layer's work to the CPU: copies x, [tokens, hidden], and its picks to the mailbox in pinned RAM, and then
// raises the doorbell's `requested`. The system-wide fence makes the data visible before the flag.
__global__ void __launch_bounds__(kThreads) request_kernel(Mailbox mailbox, Rows x, const Pick* picks, int pick_count) {
  await_earlier_kernels();
  // The loads all start before the first store.
  const int own = blockIdx.x * kThreads + threadIdx.x;
  const Pick own_pick = own < pick_count ? picks[own] : Pick{};
  const uint64_t exchange = mailbox.counter->exchange + 1;
  for_each_vector(x, [&](size_t i, const float4& value) { reinterpret_cast<float4*>(mailbox.x)[i] = value; });
#pragma unroll 1
  for (int i = own; i < pick_count; i += gridDim.x * kThreads) mailbox.picks[i] = i == own ? own_pick : picks[i];
  __syncthreads();
  if (threadIdx.x != 0) return;
  __threadfence_system();
  // The last block to finish rings.
  if (gridDim.x > 1) {
    if (atomicInc(&mailbox.counter->blocks_done, gridDim.x - 1) != gridDim.x - 1) return;
    __threadfence_system();
  }
  *static_cast<volatile uint64_t*>(&mailbox.doorbell->requested) = mailbox.counter->exchange = exchange;
}

// Spins until the CPU has answered the latest request, and adds its result to `out`, [tokens, hidden]. After `patience`
// nanoseconds it flags a time-out and goes on, so that a dead host cannot hang the GPU. Later waits then end at once.
__global__ void __launch_bounds__(kThreads) answer_kernel(Mailbox mailbox, uint64_t patience, Rows out) {
  await_earlier_kernels();
  if (threadIdx.x == 0 && mailbox.counter->given_up == 0) {
    const uint64_t exchange = mailbox.counter->exchange;
    const uint64_t start = nanoseconds();
    volatile Doorbell& doorbell = *mailbox.doorbell;
    while (load_acquire(&mailbox.doorbell->answered) < exchange) {
      if (static_cast<int64_t>(nanoseconds() - start) > static_cast<int64_t>(patience)) {
        mailbox.counter->given_up = 1;
        doorbell.timed_out = 1;
        break;
      }
    }
  }
  __syncthreads();
  for_each_vector(out, [&](size_t i, float4& value) {
    const float4 result = __ldcv(reinterpret_cast<const float4*>(mailbox.result) + i);
    value = {value.x + result.x, value.y + result.y, value.z + result.z, value.w + result.w};
  });
}

}  // namespace

void post_guesses(Queue queue, const Mailbox& mailbox, const Pick* guesses, int count) {
  require(count <= kMaxGuesses, "the mailbox has room for the guesses");
  launch("handing guesses to the CPU", guess_kernel, queue, 1, count, 0, mailbox, guesses);
}

void post_request(Queue queue, const Mailbox& mailbox, Rows x, const Pick* picks, int pick_count) {
  require(vectorizable(x), "rows for the CPU are aligned");
  launch("handing work to the CPU", request_kernel, queue, blocks_for(x), kThreads, 0, mailbox, x, picks, pick_count);
}

void add_answer(Queue queue, const Mailbox& mailbox, double seconds, Rows out) {
  require(vectorizable(out), "rows from the CPU are aligned");
  launch("waiting for the CPU", answer_kernel, queue, blocks_for(out), kThreads, 0, mailbox,
         static_cast<uint64_t>(lesser(seconds, 1e9) * 1e9), out);
}

}  // namespace tandem::cuda
