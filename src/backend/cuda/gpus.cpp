// Finds the GPUs, and connects them.

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <fstream>
#include <mutex>
#include <numeric>

#include "backend/cuda/collectives/collectives.h"
#include "backend/cuda/handles.h"
#include "backend/gpu_facts.h"
#include "backend/trial_sum.h"
#include "base/error.h"
#include "base/log.h"

namespace tandem {
namespace {

std::optional<std::string> obstacle_of(int device) {
  cudaDeviceProp properties{};
  if (const cudaError_t status = cudaGetDeviceProperties(&properties, device); status != cudaSuccess) {
    return cudaGetErrorString(status);
  }
  if (properties.major < 8) {
    return fmt::format("the {} has compute capability {}.{}, and 8.0 is the least that works", properties.name,
                       properties.major, properties.minor);
  }
  return std::nullopt;
}

std::string pci_address_of(int device) {
  char address[32] = {};
  cuda::check(cudaDeviceGetPCIBusId(address, sizeof address, device), "start-up");
  std::ranges::transform(address, address, [](unsigned char c) { return std::tolower(c); });
  return address;
}

GpuFact examine(int device) {
  GpuFact fact;
  try {
    cudaDeviceProp properties{};
    cuda::check(cudaGetDeviceProperties(&properties, device), "start-up");
    fact = {properties.name, {properties.major, properties.minor}, pci_address_of(device)};
    cuda::use_device(device);
    cuda::check(cudaMemGetInfo(&fact.free_bytes, &fact.total_bytes), "start-up");
    fact.compiled_for = cuda::compiled_capability();
  } catch (const Error& error) {
    fact.failure = error.what();
  }
  return fact;
}

// -1 if it is not known.
int numa_node_of(int device) {
  int node = 0;
  return std::ifstream(fmt::format("/sys/bus/pci/devices/{}/numa_node", pci_address_of(device))) >> node ? node : -1;
}

// Ranks get their workers and RAM in order of node too, so each is near its GPU where the machine is symmetric.
std::vector<int> choose_devices(const GpuRanks& ranks) {
  std::vector<int> devices(ranks.count);
  if (ranks.share_one_gpu) return devices;
  int visible = 0;
  cuda::check(cudaGetDeviceCount(&visible), "start-up");
  if (ranks.count > visible) {
    fail("--tensor-parallel-size asks for {} GPUs, but {} {} visible; lower it, or check CUDA_VISIBLE_DEVICES",
         ranks.count, visible, visible == 1 ? "is" : "are");
  }
  std::iota(devices.begin(), devices.end(), 0);
  for (const int device : devices) {
    if (const auto obstacle = obstacle_of(device))
      fail("GPU {} cannot be used: {}; choose others with CUDA_VISIBLE_DEVICES", device, *obstacle);
  }
  std::ranges::stable_sort(devices, {}, numa_node_of);
  return devices;
}

// NCCL may connect only at its first sum, so a transport counts as working once it has passed the trial.
std::unique_ptr<Collectives> connect(std::span<cuda::QueuedBackend* const> backends, const GpuRanks& ranks,
                                     double wait_seconds) {
  if (ranks.transport == GpuTransport::kAuto && ranks.count == 1) return nullptr;
  const double seconds = std::min(wait_seconds, 60.0);
  const auto tried = [&](std::unique_ptr<Collectives> collectives) {
    run_trial_sums(*collectives, std::vector<Backend*>(backends.begin(), backends.end()), seconds);
    return collectives;
  };
  const bool shared = ranks.share_one_gpu && ranks.count > 1;
  if (ranks.transport != GpuTransport::kHost) {
    try {
      if (const auto obstacle = shared ? "it needs a GPU for each rank" : cuda::nccl_obstacle()) throw Error(*obstacle);
      return tried(make_nccl_collectives(backends, seconds));
    } catch (const Error& error) {
      const char* remedy = shared || cuda::nccl_obstacle()
                               ? ""
                               : ". NCCL may need NCCL_P2P_DISABLE=1, or more of /dev/shm (docker's --shm-size 1g)";
      if (ranks.transport == GpuTransport::kNccl)
        fail("--collectives nccl cannot work: {}; leave the flag out{}", error.what(), remedy);
      log::warning("NCCL is not used, so the GPUs exchange their sums through RAM: {}{}", error.what(), remedy);
    }
  }
  return tried(make_staged_collectives(backends));
}

}  // namespace

void expect_several_ranks() {
  // Loading a kernel at its first launch waits for the whole GPU, and streams that share a queue wait for each other.
  static std::once_flag once;
  std::call_once(once, [] {
    setenv("CUDA_MODULE_LOADING", "EAGER", 1);
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
    // Has NCCL connect all its algorithms at start-up, where a failure still has a remedy.
    setenv("NCCL_RUNTIME_CONNECT", "0", 0);
  });
}

std::optional<std::string> gpu_obstacle() {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) return "no NVIDIA driver is installed";
  return obstacle_of(0);
}

int visible_gpus() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

GpuFacts gather_gpu_facts() {
  GpuFacts facts{.built_with = CUDART_VERSION};
  if (cudaDriverGetVersion(&facts.driver) != cudaSuccess || facts.driver == 0) return facts;
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    facts.failure = cudaGetErrorString(status);
    return facts;
  }
  for (int device = 0; device < count; ++device) facts.gpus.push_back(examine(device));
  if (count > 1) facts.nccl_obstacle = cuda::nccl_obstacle();
  return facts;
}

Devices open_gpus(const GpuOptions& options, const GpuRanks& ranks) {
  GpuOptions own = options;
  // Kernels that start early, behind one that waits for another rank, would take the room that that rank needs.
  own.portable = options.portable || (ranks.share_one_gpu && ranks.count > 1);
  Devices devices;
  std::vector<cuda::QueuedBackend*> backends;
  for (const int device : choose_devices(ranks)) {
    std::unique_ptr<cuda::QueuedBackend> backend = cuda::make_backend(device, own);
    backends.push_back(backend.get());
    devices.backends.push_back(std::move(backend));
  }
  devices.collectives = connect(backends, ranks, options.wait_seconds);
  return devices;
}

}  // namespace tandem
