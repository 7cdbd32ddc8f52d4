// Sums through NCCL. It is loaded only when it is needed, and the build does not need its header: these few calls are
// the same in every release since 2.14.
//
// NCCL's guide allows ncclCommAbort only on a non-blocking communicator, while no other thread is in a call on it, and
// wants it from every rank. So calls here return at once and are polled, and each holds its communicator's mutex.

#include <dlfcn.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cmath>
#include <future>
#include <mutex>
#include <thread>

#include "backend/cuda/collectives/collectives.h"
#include "backend/cuda/handles.h"
#include "base/clock.h"
#include "base/error.h"

namespace tandem::cuda {
namespace {

// From nccl.h.
constexpr int kNcclSuccess = 0;
constexpr int kNcclInProgress = 7;
constexpr int kNcclFloat32 = 7;
constexpr int kNcclSum = 0;
constexpr int kNcclAverage = 4;

constexpr int kOldestNccl = 21400;  // the first with non-blocking communicators

using Communicator = void*;

struct NcclUniqueId {
  char bytes[128];
};

// The start of ncclConfig_t. NCCL reads `size` bytes, and gives all later fields their defaults.
struct NcclConfig {
  size_t size = sizeof(NcclConfig);
  unsigned magic = 0xcafebeef;
  unsigned version = kOldestNccl;
  int blocking = 0;
  int cluster_size = INT_MIN;  // NCCL's "not set"
};

// The library's functions, or in `obstacle` why they could not be loaded.
struct Nccl {
  std::optional<std::string> obstacle;
  int version = 0;  // 22809 for 2.28.9
  const char* (*error_text)(int) = nullptr;
  int (*unique_id)(NcclUniqueId*) = nullptr;
  int (*start_group)() = nullptr;
  int (*end_group)() = nullptr;
  int (*connect)(Communicator*, int ranks, NcclUniqueId, int rank, NcclConfig*) = nullptr;
  int (*state)(Communicator, int*) = nullptr;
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
    const bool loaded = library != nullptr && find(get_version, "ncclGetVersion");
    if (loaded && (get_version(&version) != kNcclSuccess || version < kOldestNccl)) {
      obstacle = "libnccl.so.2 is older than 2.14";
    } else if (!loaded || !find(error_text, "ncclGetErrorString") || !find(unique_id, "ncclGetUniqueId") ||
               !find(start_group, "ncclGroupStart") || !find(end_group, "ncclGroupEnd") ||
               !find(connect, "ncclCommInitRankConfig") || !find(state, "ncclCommGetAsyncError") ||
               !find(all_reduce, "ncclAllReduce") || !find(abort, "ncclCommAbort") ||
               !find(destroy, "ncclCommDestroy")) {
      obstacle = dlerror();
    }
  }
};

const Nccl& nccl() {
  static const Nccl loaded;
  return loaded;
}

// Owns a communicator for each rank, all in this process. A sum joins its rank's stream, and can be captured in a
// graph. Such graphs must be destroyed before this object is.
class NcclCollectives final : public Collectives {
 public:
  explicit NcclCollectives(std::span<QueuedBackend* const> ranks) {
    for (const QueuedBackend* rank : ranks) members_.emplace_back(std::make_shared<Member>())->queue = rank->queue();
  }
  NcclCollectives(const NcclCollectives&) = delete;
  NcclCollectives& operator=(const NcclCollectives&) = delete;
  ~NcclCollectives() override {
    // An abort frees GPU memory, which must not overlap with the sums of a transport that takes over.
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
    for (const auto& member : members_) {
      if (aborted_) {
        member->abort_ended.get_future().wait_until(deadline);
      } else if (member->communicator != nullptr) {
        nccl().destroy(member->communicator);
      }
    }
  }

  void connect(double seconds) {
    const int ranks = static_cast<int>(members_.size());
    NcclUniqueId id{};
    check_status(nccl().unique_id(&id), "start-up");
    check_status(nccl().start_group(), "start-up");
    int status = kNcclSuccess;
    for (int rank = 0; rank < ranks && !is_failure(status); ++rank) {
      NcclConfig config;
      use_device(members_[rank]->queue.device);
      status = nccl().connect(&members_[rank]->communicator, ranks, id, rank, &config);
    }
    const int group_status = nccl().end_group();
    check_status(status, "start-up");
    check_status(group_status, "start-up");
    await(members_, "start-up", seconds);
  }

  [[nodiscard]] std::string description() const override {
    return fmt::format("NCCL {}.{}.{}", nccl().version / 10000, nccl().version / 100 % 100, nccl().version % 100);
  }

  void all_reduce(int rank, float* values, size_t count) override {
    // Over one rank NCCL skips a sum, but runs a kernel for the average, which is the same.
    const int operation = members_.size() == 1 ? kNcclAverage : kNcclSum;
    Member& member = *members_[rank];
    const int status = call(member, "a sum", [&] {
      return nccl().all_reduce(values, values, count, kNcclFloat32, operation, member.communicator,
                               member.queue.stream);
    });
    // Nothing else may join the stream until NCCL has queued its kernel.
    if (status == kNcclInProgress) await(std::span(members_).subspan(rank, 1), "a sum", INFINITY);
  }

  // ncclCommAbort stops the kernels at once, but may wait for the other ranks' aborts, and does not return while a
  // graph refers to the communicator. So each gets a thread.
  void abort() override {
    if (aborted_.exchange(true)) return;
    for (const auto& member : members_) {
      std::thread([member] {
        // Waits for a call that is under way. Later ones see `aborted_`.
        std::unique_lock(member->mutex).unlock();
        if (member->communicator != nullptr) nccl().abort(member->communicator);
        member->abort_ended.set_value();
      }).detach();
    }
  }

  [[nodiscard]] std::optional<int> straggler() const override { return std::nullopt; }

 private:
  // Shared with the thread that aborts it, which may outlive this object.
  struct Member {
    Queue queue;
    Communicator communicator = nullptr;
    std::mutex mutex;
    std::promise<void> abort_ended;
  };

  static bool is_failure(int status) { return status != kNcclSuccess && status != kNcclInProgress; }

  // A communicator that has failed can only be aborted.
  void check_status(int status, const char* doing) {
    if (!is_failure(status)) return;
    failure_ = status;
    abort();
    fail("NCCL failed at {}: {}; NCCL_DEBUG=INFO says more, and --collectives host does without it", doing,
         nccl().error_text(status));
  }

  template <class Call>
  int call(Member& member, const char* doing, const Call& function) {
    const std::lock_guard lock(member.mutex);
    if (aborted_) {
      check_status(failure_, doing);
      fail("another rank has failed");
    }
    const int status = function();
    check_status(status, doing);
    return status;
  }

  // Polls all in turn, as one rank's failure can leave the others in progress for ever.
  void await(std::span<const std::shared_ptr<Member>> members, const char* doing, double seconds) {
    for (const double deadline = monotonic_seconds() + seconds;; std::this_thread::yield()) {
      bool done = true;
      for (const auto& member : members) {
        const auto poll = [&] {
          int state = kNcclSuccess;
          const int status = nccl().state(member->communicator, &state);
          return status == kNcclSuccess ? state : status;
        };
        done = call(*member, doing, poll) == kNcclSuccess && done;
      }
      if (done) return;
      if (monotonic_seconds() < deadline) continue;
      abort();
      fail("NCCL took over {} s at {}", seconds, doing);
    }
  }

  std::vector<std::shared_ptr<Member>> members_;
  std::atomic<bool> aborted_{false};
  std::atomic<int> failure_{kNcclSuccess};  // so that every rank reports the cause
};

}  // namespace

std::optional<std::string> nccl_obstacle() { return nccl().obstacle; }

std::unique_ptr<Collectives> make_nccl_collectives(std::span<QueuedBackend* const> ranks, double seconds) {
  auto collectives = std::make_unique<NcclCollectives>(ranks);
  collectives->connect(seconds);
  return collectives;
}

}  // namespace tandem::cuda
