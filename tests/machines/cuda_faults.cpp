// Makes the CUDA runtime behave as it does on other machines. Each fault is off unless its variable holds a number:
//
//   FAULT_PINNED_BYTES      the most that may be pinned in all, as under WSL2
//   FAULT_PINNED_CALL_BYTES the most that one call may pin
//   FAULT_REGISTERED_RANGES how many ranges may be registered at once
//   FAULT_OTHER_POINTER     kernels see registered memory at another address, as under WSL2
//   FAULT_DRIVER_VERSION    what the driver reports, such as 12020
//   FAULT_GPUS              how many GPUs there seem to be, all of which are the first

#include <cuda_runtime_api.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>

// Declares CUDA's own function as real_NAME, and starts the definition of what the linker calls in its place. The
// second macro lets CUDA's header rename the function first.
#define WRAP_SYMBOL(name, function, parameters)                \
  cudaError_t real_##name parameters asm("__real_" #function); \
  cudaError_t wrap_##name parameters asm("__wrap_" #function); \
  cudaError_t wrap_##name parameters
#define WRAP(name, function, parameters) WRAP_SYMBOL(name, function, parameters)

namespace {

struct PinnedRange {
  size_t bytes = 0;
  void* on_device = nullptr;  // only under FAULT_OTHER_POINTER
};

std::mutex pin_mutex;
std::map<void*, PinnedRange> pinned_ranges;
size_t registered_ranges = 0;

std::optional<size_t> fault(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr ? std::optional(std::strtoull(value, nullptr, 10)) : std::nullopt;
}

bool exceeds(size_t amount, const char* variable) { return amount > fault(variable).value_or(amount); }

bool refuses_to_pin(size_t bytes) {
  size_t total = bytes;
  for (const auto& [start, range] : pinned_ranges) total += range.bytes;
  return exceeds(bytes, "FAULT_PINNED_CALL_BYTES") || exceeds(total, "FAULT_PINNED_BYTES");
}

int true_device(int device) { return fault("FAULT_GPUS") ? 0 : device; }

}  // namespace

WRAP(allocate, cudaHostAlloc, (void** memory, size_t bytes, unsigned flags)) {
  const std::lock_guard lock(pin_mutex);
  const cudaError_t status = refuses_to_pin(bytes) ? cudaErrorMemoryAllocation : real_allocate(memory, bytes, flags);
  if (status == cudaSuccess) pinned_ranges[*memory] = {bytes};
  return status;
}

WRAP(free, cudaFreeHost, (void* memory)) {
  const std::lock_guard lock(pin_mutex);
  pinned_ranges.erase(memory);
  return real_free(memory);
}

// Registered memory is only read, so a pinned copy can stand for its other address. The original stays unmapped.
WRAP(register, cudaHostRegister, (void* memory, size_t bytes, unsigned flags)) {
  const std::lock_guard lock(pin_mutex);
  if (refuses_to_pin(bytes) || exceeds(registered_ranges + 1, "FAULT_REGISTERED_RANGES"))
    return cudaErrorMemoryAllocation;
  PinnedRange range{bytes};
  const cudaError_t status = fault("FAULT_OTHER_POINTER") ? real_allocate(&range.on_device, bytes, cudaHostAllocMapped)
                                                          : real_register(memory, bytes, flags);
  if (status != cudaSuccess) return status;
  if (range.on_device != nullptr) std::memcpy(range.on_device, memory, bytes);
  pinned_ranges[memory] = range;
  ++registered_ranges;
  return cudaSuccess;
}

WRAP(unregister, cudaHostUnregister, (void* memory)) {
  const std::lock_guard lock(pin_mutex);
  void* on_device = pinned_ranges.extract(memory).mapped().on_device;
  --registered_ranges;
  return on_device != nullptr ? real_free(on_device) : real_unregister(memory);
}

WRAP(device_pointer, cudaHostGetDevicePointer, (void** on_device, void* memory, unsigned flags)) {
  const std::lock_guard lock(pin_mutex);
  *on_device = pinned_ranges.at(memory).on_device;
  return *on_device != nullptr ? cudaSuccess : real_device_pointer(on_device, memory, flags);
}

WRAP(driver_version, cudaDriverGetVersion, (int* version)) {
  const cudaError_t status = real_driver_version(version);
  *version = static_cast<int>(fault("FAULT_DRIVER_VERSION").value_or(*version));
  return status;
}

WRAP(device_count, cudaGetDeviceCount, (int* count)) {
  const cudaError_t status = real_device_count(count);
  *count = static_cast<int>(fault("FAULT_GPUS").value_or(*count));
  return status;
}

WRAP(set_device, cudaSetDevice, (int device)) { return real_set_device(true_device(device)); }

WRAP(bus_id, cudaDeviceGetPCIBusId, (char* text, int length, int device)) {
  return real_bus_id(text, length, true_device(device));
}

WRAP(properties, cudaGetDeviceProperties, (cudaDeviceProp * properties, int device)) {
  return real_properties(properties, true_device(device));
}
