#pragma once

#include <memory>
#include <type_traits>

#include "backend/cuda/check.h"

namespace tandem::cuda {

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

// What a thread allocates, creates or launches goes to the GPU that it last chose.
inline void use_device(int device) { check(cudaSetDevice(device), "choosing it"); }

inline Owned<cudaStream_t> make_stream(int device) {
  use_device(device);
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "making a stream");
  return {stream, cudaStreamDestroy};
}

inline Owned<cudaEvent_t> make_event(unsigned flags = cudaEventDisableTiming) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "making an event");
  return {event, cudaEventDestroy};
}

}  // namespace tandem::cuda
