#include "backend/cuda/offload/h2d.h"

#include <array>
#include <list>
#include <optional>

#include "backend/cuda/handles.h"
#include "backend/cuda/offload/upload_stager.h"

namespace tandem::cuda {
namespace {

constexpr const char* kUploading = "uploading experts";

bool has_happened(const Owned<cudaEvent_t>& event) {
  const cudaError_t status = cudaEventQuery(event.get());
  if (status != cudaErrorNotReady) check(status, kUploading);
  return status == cudaSuccess;
}

void record(const Owned<cudaEvent_t>& event, cudaStream_t stream) {
  check(cudaEventRecord(event.get(), stream), kUploading);
}

void wait_for(const Owned<cudaEvent_t>& event, cudaStream_t stream) {
  check(cudaStreamWaitEvent(stream, event.get()), kUploading);
}

// Owns three streams beside the main one: two for the copy engines, and one for the fetch kernel. Events order
// them against the main stream, so the host does not wait. Each upload is timed, as the uploader balances its work by
// the link's real speed.
class PcieH2dLink final : public H2dLink {
 public:
  PcieH2dLink(Backend& memory, const Queue& queue) : memory_(memory), queue_(queue) {}

  Buffer pin(std::byte* memory, size_t bytes) override {
    use_device(queue_.device);
    if (cudaHostRegister(memory, bytes, cudaHostRegisterMapped) != cudaSuccess) {
      cudaGetLastError();
      return nullptr;
    }
    const auto unpin = [device = queue_.device, memory](std::byte* /*on_gpu*/) {
      cudaSetDevice(device);
      cudaDeviceSynchronize();  // an upload may still be reading it
      cudaHostUnregister(memory);
    };
    void* on_gpu = nullptr;
    check(cudaHostGetDevicePointer(&on_gpu, memory, 0), "pinning experts");
    return {static_cast<std::byte*>(on_gpu), unpin};
  }

  void enable_staging() override { stager_.emplace(memory_, queue_.device); }

  void upload(int lane, std::span<const Copy> copies) override {
    use_device(queue_.device);
    if (spare_timers_.empty()) spare_timers_.emplace_back();
    timers_.splice(timers_.end(), spare_timers_, spare_timers_.begin());
    Timer& timer = timers_.back();
    timer.bytes = 0;
    wait_for(lanes_.at(lane).released, copy_stream_.get());
    record(timer.start, copy_stream_.get());
    for (const Copy& copy : copies) {
      if (copy.pinned) {
        check(cudaMemcpyAsync(copy.destination, copy.source, copy.bytes, cudaMemcpyDefault, copy_stream_.get()),
              kUploading);
      } else {
        require(stager_.has_value(), "staging is enabled before RAM that is not pinned is uploaded");
        stager_->upload(copy, copy_stream_.get());
      }
      timer.bytes += static_cast<double>(copy.bytes);
    }
    record(timer.end, copy_stream_.get());
    record(lanes_[lane].arrived, copy_stream_.get());
  }

  void download(int lane, std::span<const Copy> copies) override {
    use_device(queue_.device);
    wait_for(lanes_.at(lane).released, download_stream_.get());
    for (const Copy& copy : copies) {
      check(cudaMemcpyAsync(copy.destination, copy.source, copy.bytes, cudaMemcpyDefault, download_stream_.get()),
            "moving experts to RAM");
    }
    record(lanes_[lane].arrived, download_stream_.get());
  }

  void acquire(int lane) override { wait_for(lanes_.at(lane).arrived, queue_.stream); }
  void release(int lane) override { record(lanes_.at(lane).released, queue_.stream); }
  [[nodiscard]] bool has_arrived(int lane) const override { return has_happened(lanes_.at(lane).arrived); }

  UploadProgress progress() override {
    UploadProgress progress;
    while (!timers_.empty() && has_happened(timers_.front().end)) {
      float milliseconds = 0;
      check(cudaEventElapsedTime(&milliseconds, timers_.front().start.get(), timers_.front().end.get()), kUploading);
      progress.finished_bytes += timers_.front().bytes;
      progress.seconds += milliseconds / 1e3;
      spare_timers_.splice(spare_timers_.end(), timers_, timers_.begin());
    }
    for (const Timer& timer : timers_) progress.pending_bytes += timer.bytes;
    return progress;
  }

  void mark_fetch() override { record(fork_, queue_.stream); }
  void start_fetch(const TailFetch& fetch) override {
    wait_for(fork_, fetch_stream_.get());
    fetch_tails({.stream = fetch_stream_.get()}, fetch);
    record(join_, fetch_stream_.get());
  }
  void join_fetch() override { wait_for(join_, queue_.stream); }

 private:
  struct Lane {
    Owned<cudaEvent_t> arrived = make_event();
    Owned<cudaEvent_t> released = make_event();
  };
  struct Timer {
    Owned<cudaEvent_t> start = make_event(cudaEventDefault);
    Owned<cudaEvent_t> end = make_event(cudaEventDefault);
    double bytes = 0;
  };

  Backend& memory_;
  const Queue& queue_;  // the back end's, which changes within a branch
  Owned<cudaStream_t> copy_stream_ = make_stream(queue_.device);
  Owned<cudaStream_t> download_stream_ = make_stream(queue_.device);
  Owned<cudaStream_t> fetch_stream_ = make_stream(queue_.device, /*urgent=*/true);
  Owned<cudaEvent_t> fork_ = make_event();
  Owned<cudaEvent_t> join_ = make_event();
  std::array<Lane, kLanes> lanes_;
  std::list<Timer> timers_;  // of uploads not yet reported, oldest first
  std::list<Timer> spare_timers_;
  std::optional<UploadStager> stager_;
};

}  // namespace

std::unique_ptr<H2dLink> make_uplink(Backend& memory, const Queue& queue) {
  return std::make_unique<PcieH2dLink>(memory, queue);
}

}  // namespace tandem::cuda
