// NCCL is loaded only when it is needed, and the build does not need its header: these few calls are the same in every
// release since 2.10.

#include <dlfcn.h>

#include <atomic>
#include <thread>

#include "backend/cuda/collectives.h"
#include "base/error.h"

namespace tandem::cuda {
namespace {

using Communicator = void*;

constexpr int kFloat32 = 7;
constexpr int kSum = 0;
constexpr int kAverage = 4;

struct Nccl {
  std::optional<std::string> obstacle;
  int version = 0;  // 22809 for 2.28.9
  const char* (*error_text)(int) = nullptr;
  int (*connect)(Communicator*, int count, const int* devices) = nullptr;
  int (*all_reduce)(const void*, void*, size_t count, int type, int operation, Communicator, cudaStream_t) = nullptr;
  int (*abort)(Communicator) = nullptr;
  int (*destroy)(Communicator) = nullptr;

  Nccl() {
    void* library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
    const auto find = [&]<class Function>(Function*& function, const char* name) {
      function = reinterpret_cast<Function*>(dlsym(library, name));
      return function != nullptr;
    };
    int (*get_version)(int*) = nullptr;
    if (library == nullptr || !find(get_version, "ncclGetVersion") || !find(error_text, "ncclGetErrorString") ||
        !find(connect, "ncclCommInitAll") || !find(all_reduce, "ncclAllReduce") || !find(abort, "ncclCommAbort") ||
        !find(destroy, "ncclCommDestroy")) {
      obstacle = dlerror();
    } else if (get_version(&version) != 0 || version < 21000) {
      obstacle = "libnccl.so.2 is older than 2.10";
    }
  }

  void check(int status, const char* doing) const {
    if (status == 0) return;
    fail("NCCL failed at {}: {}; NCCL_DEBUG=INFO says more, and --collectives host does without it", doing,
         error_text(status));
  }
};

const Nccl& nccl() {
  static const Nccl loaded;
  return loaded;
}

class NcclCollectives final : public Collectives {
 public:
  explicit NcclCollectives(std::span<QueuedBackend* const> ranks) : communicators_(ranks.size()) {
    std::vector<int> devices;
    for (const QueuedBackend* rank : ranks) devices.push_back(queues_.emplace_back(rank->queue()).device);
    nccl().check(nccl().connect(communicators_.data(), static_cast<int>(devices.size()), devices.data()), "start-up");
  }
  NcclCollectives(const NcclCollectives&) = delete;
  NcclCollectives& operator=(const NcclCollectives&) = delete;
  ~NcclCollectives() override {
    if (aborted_) return;
    for (Communicator communicator : communicators_) nccl().destroy(communicator);
  }

  [[nodiscard]] std::string description() const override {
    return fmt::format("NCCL {}.{}.{}", nccl().version / 10000, nccl().version / 100 % 100, nccl().version % 100);
  }

  void all_reduce(int rank, float* values, size_t count) override {
    if (aborted_) fail("another rank has failed");
    // Over one rank NCCL skips a sum, but runs a kernel for the average, which is the same.
    const int operation = queues_.size() == 1 ? kAverage : kSum;
    nccl().check(
        nccl().all_reduce(values, values, count, kFloat32, operation, communicators_[rank], queues_[rank].stream),
        "a sum");
  }

  // That call stops the kernels at once, but does not return while a graph refers to the communicator.
  void abort() override {
    if (aborted_.exchange(true)) return;
    for (Communicator communicator : communicators_) std::thread(nccl().abort, communicator).detach();
  }

  [[nodiscard]] std::optional<int> straggler() const override { return std::nullopt; }

 private:
  std::vector<Queue> queues_;
  std::vector<Communicator> communicators_;
  std::atomic<bool> aborted_{false};
};

}  // namespace

std::optional<std::string> nccl_obstacle() { return nccl().obstacle; }

std::unique_ptr<Collectives> make_nccl_collectives(std::span<QueuedBackend* const> ranks) {
  return std::make_unique<NcclCollectives>(ranks);
}

}  // namespace tandem::cuda
