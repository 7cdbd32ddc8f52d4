#pragma once

#include <memory>
#include <type_traits>

#include "backend/cuda/check.h"

namespace tandem::cuda {

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

// What a thread allocates, creates or launches goes to the GPU that it last chose.
inline void use_device(int device) { check(cudaSetDevice(device), "choosing it"); }

// The blocks of an urgent stream's kernels get the next room that comes free.
inline Owned<cudaStream_t> make_stream(int device, bool urgent = false) {
  use_device(device);
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, urgent ? -1 : 0), "making a stream");
  return {stream, cudaStreamDestroy};
}

inline Owned<cudaEvent_t> make_event(unsigned flags = cudaEventDisableTiming) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "making an event");
  return {event, cudaEventDestroy};
}

}  // namespace tandem::cuda
