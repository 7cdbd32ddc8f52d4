// A libnccl.so.2 that starts well and then fails at its first sum, in the way that FAULT_NCCL names:
//
//   refused   rank 1 cannot connect, and the others wait for it
//   silent    no rank finishes connecting
//   stuck     the sum is queued, and holds up its stream until the abort
//   wrong     the sum is skipped
//
// It ends the process if it is used against the rules in NCCL's guide, and reports each abort on standard error.

#include <dlfcn.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <thread>

namespace {

constexpr int kSuccess = 0;
constexpr int kSystemError = 2;
constexpr int kInProgress = 7;

struct MockId {
  char bytes[128];
};

struct MockConfig {
  size_t size;
  unsigned magic;
  unsigned version;
  int blocking;
};

struct MockCommunicator {
  int rank = 0;
  bool blocking = true;
  int state = kSuccess;
  std::atomic<bool> in_call = false;
  std::atomic<bool> aborted = false;
};

std::array<MockCommunicator, 8> communicators;

void demand(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "mock NCCL: broken rule: %s\n", rule);
  std::abort();
}

// Lasts long enough for an abort that does not wait for it to be caught.
void take_call(MockCommunicator* communicator) {
  demand(!communicator->aborted, "no call follows an abort");
  demand(!communicator->in_call.exchange(true), "one thread at a time uses a communicator");
  std::this_thread::sleep_for(std::chrono::milliseconds(5));
  communicator->in_call = false;
}

void hold_stream(void* stream, MockCommunicator* communicator) {
  using Callback = void (*)(void*);
  const auto launch =
      reinterpret_cast<int (*)(void*, Callback, void*)>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuLaunchHostFunc"));
  const Callback wait = [](void* own) { static_cast<MockCommunicator*>(own)->aborted.wait(false); };
  demand(launch(stream, wait, communicator) == 0, "a sum's stream is valid");
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int ncclGetVersion(int* version) {
  *version = 22809;
  return kSuccess;
}
const char* ncclGetErrorString(int /*status*/) { return "unhandled system error"; }
int ncclGetUniqueId(MockId* /*id*/) { return kSuccess; }
int ncclGroupStart() { return kSuccess; }
int ncclGroupEnd() { return kInProgress; }

int ncclCommInitRankConfig(MockCommunicator** made, int /*ranks*/, MockId /*id*/, int rank, MockConfig* config) {
  demand(config->magic == 0xcafebeef && config->version >= 21400, "a config is initialised");
  *made = &communicators.at(rank);
  (*made)->rank = rank;
  (*made)->blocking = config->blocking != 0;
  return kSuccess;
}

int ncclCommGetAsyncError(MockCommunicator* communicator, int* state) {
  take_call(communicator);
  *state = communicator->state;
  return kSuccess;
}

int ncclAllReduce(const void* /*from*/, void* /*to*/, size_t /*count*/, int /*type*/, int /*operation*/,
                  MockCommunicator* communicator, void* stream) {
  take_call(communicator);
  const char* variable = std::getenv("FAULT_NCCL");
  const std::string_view fault = variable != nullptr ? variable : "wrong";
  if (fault == "stuck") hold_stream(stream, communicator);
  if (fault == "stuck" || fault == "wrong") return kSuccess;
  communicator->state = fault == "refused" && communicator->rank == 1 ? kSystemError : kInProgress;
  return kInProgress;
}

int ncclCommAbort(MockCommunicator* communicator) {
  demand(!communicator->blocking, "only a non-blocking communicator is aborted");
  take_call(communicator);
  communicator->aborted = true;
  communicator->aborted.notify_all();
  std::fprintf(stderr, "mock NCCL: rank %d aborted\n", communicator->rank);
  return kSuccess;
}

int ncclCommDestroy(MockCommunicator* communicator) {
  take_call(communicator);
  demand(communicator->state == kSuccess, "a communicator that failed is aborted, not destroyed");
  return kSuccess;
}
}
// NOLINTEND(readability-identifier-naming)
