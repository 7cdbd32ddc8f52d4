#include "backend/cuda/cuda_backend.h"

#include <algorithm>
#include <cstring>
#include <future>
#include <map>
#include <mutex>
#include <utility>

#include "backend/cuda/handles.h"
#include "backend/cuda/offload/flag_link.h"
#include "backend/cuda/offload/h2d.h"
#include "backend/gpu_facts.h"
#include "backend/pinning.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"

namespace tandem {
namespace {

using cuda::check;
using cuda::Owned;

constexpr size_t kMaxRecordings = 128;

// A short step as a CUDA graph, with the CPU's part of each layer, which the host repeats in order at every replay.
struct Recording {
  Owned<cudaGraphExec_t> graph{nullptr, cudaGraphExecDestroy};
  std::vector<cuda::FlagLink::Exchange> exchanges;
  uint64_t last_used = 0;
};

// A stream beside the main one, with its part of the scratch memory.
struct SideStream {
  explicit SideStream(int device) : stream(cuda::make_stream(device, /*urgent=*/true)) {}

  Owned<cudaStream_t> stream;
  Owned<cudaEvent_t> forked = cuda::make_event();
  Owned<cudaEvent_t> ended = cuda::make_event();
  cuda::Queue queue;
  bool open = false;
};

// One GPU. It owns the stream that all operations join, their scratch memory, the graphs of short steps, and the two
// paths to the host: FlagLink for activations, and PcieH2dLink for weights. One thread at a time may use it, except for
// fill() and allocation.
class CudaBackend final : public cuda::QueuedBackend {
 public:
  CudaBackend(int device, const GpuOptions& options) : options_(options), stream_(cuda::make_stream(device)) {
    check(cudaGetDeviceProperties(&properties_, device), "start-up");
    queue_.device = device;
    queue_.stream = stream_.get();
    int driver = 0;
    check(cudaDriverGetVersion(&driver), "start-up");
    const bool portable = options.portable || (options.graphs && !graphs_allow_overlap(CUDART_VERSION, driver));
    kernels_ = choose_gpu_kernels({properties_.major, properties_.minor}, cuda::compiled_capability(), portable);
    queue_.overlap_launches = kernels_.overlap_launches;
    queue_.multiprocessors = properties_.multiProcessorCount;
  }

  [[nodiscard]] std::string description() const override {
    return fmt::format("{} (compute capability {}.{}, {} kernels)", properties_.name, properties_.major,
                       properties_.minor, kernels_.name());
  }
  [[nodiscard]] cuda::Queue queue() const override { return queue_; }
  HostLink* host_link() override { return link_.get(); }
  H2dLink* h2d() override { return h2d_.get(); }

  Ceilings measure_ceilings(Format /*format*/, Probe /*probe*/) override {
    const auto seconds = [&](const std::function<void()>& issue) { return median_seconds(7, [&] { run(issue); }); };
    const size_t bytes = std::min(size_t{8} << 30, free_bytes() / 2);
    const Buffer memory = allocate(bytes);
    const SharedBlock pinned = allocate_mapped_up_to(*this, std::min(bytes, size_t{512} << 20));
    double operations = 0;
    const double burst_seconds = seconds([&] { operations = cuda::burst(queue_); });
    return {.memory_read = bytes / seconds([&] { cuda::read_memory(queue_, memory.get(), bytes); }),
            .matrix_flops = operations / burst_seconds,
            .upload = pinned.bytes / seconds([&] { copy(memory.get(), pinned.memory.get(), pinned.bytes); })};
  }

  [[nodiscard]] size_t free_bytes() const override {
    cuda::use_device(queue_.device);
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "start-up");
    return free;
  }
  [[nodiscard]] size_t total_bytes() const override { return properties_.totalGlobalMem; }

  void reserve(const StepLimits& limits) override {
    queue_.scratch_bytes = cuda::scratch_bytes(limits, queue_.multiprocessors);
    scratch_ = allocate(queue_.scratch_bytes);
    queue_.scratch = scratch_.get();
    for (int branch = 0; branch < kBranches; ++branch) {
      SideStream& side = sides_.emplace_back(queue_.device);
      side.queue = queue_;
      side.queue.stream = side.stream.get();
      side.queue.scratch_bytes = cuda::branch_scratch_bytes(limits);
      side.queue.scratch = queue_.take<std::byte>(side.queue.scratch_bytes);
    }
    expert_bytes_ = allocate(sizeof(uint64_t));
    launches_block_ = options_.graphs && probe_blocking_launches();
    link_ = std::make_unique<cuda::FlagLink>(*this, queue_, limits, options_.wait_seconds);
    h2d_ = cuda::make_uplink(*this, queue_);
  }

  Buffer allocate(size_t bytes) override {
    cuda::use_device(queue_.device);
    void* memory = nullptr;
    check(cudaMalloc(&memory, std::max<size_t>(bytes, 1)), "allocating memory");
    Buffer buffer(static_cast<std::byte*>(memory), cudaFree);
    check(cudaMemsetAsync(memory, 0, bytes, queue_.stream), "clearing memory");
    check(cudaStreamSynchronize(queue_.stream), "clearing memory");
    return buffer;
  }

  Buffer allocate_mapped(size_t bytes) override {
    Buffer memory = try_allocate_mapped(bytes);
    if (!memory) {
      fail("the system refuses to pin {} of RAM for the GPU; a lower --chunked-prefill-size needs less. {}",
           log::bytes(bytes), pinning_remedy());
    }
    return memory;
  }

  Buffer try_allocate_mapped(size_t bytes) override {
    cuda::use_device(queue_.device);
    void* memory = nullptr;
    if (cudaHostAlloc(&memory, std::max<size_t>(bytes, 1), cudaHostAllocMapped | cudaHostAllocPortable) !=
        cudaSuccess) {
      cudaGetLastError();  // clears it
      return nullptr;
    }
    std::memset(memory, 0, bytes);
    return {static_cast<std::byte*>(memory), cudaFreeHost};
  }

  void fill(std::byte* destination, size_t bytes, const std::function<void(std::byte*)>& write) override {
    SharedBlock staging;
    if (const std::lock_guard lock(staging_mutex_); !idle_staging_.empty()) {
      staging = std::move(idle_staging_.back());
      idle_staging_.pop_back();
    }
    if (staging.bytes < bytes) {
      const size_t rounded = round_up(bytes, size_t{16} << 20);
      staging = {try_allocate_mapped(rounded), rounded};
      if (!staging.memory) staging.memory = allocate_host(rounded);  // slower, as the driver then stages it again
    }
    write(staging.memory.get());
    cuda::use_device(queue_.device);
    check(cudaMemcpyAsync(destination, staging.memory.get(), bytes, cudaMemcpyDefault, cudaStreamPerThread),
          "an upload");
    check(cudaStreamSynchronize(cudaStreamPerThread), "an upload");
    const std::lock_guard lock(staging_mutex_);
    idle_staging_.push_back(std::move(staging));
  }

  void release_fill_buffers() override {
    const std::lock_guard lock(staging_mutex_);
    idle_staging_.clear();
  }

  void copy(void* destination, const void* source, size_t bytes) override {
    cuda::use_device(queue_.device);
    check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, queue_.stream), "a copy");
  }

  void copy_words(std::span<const Copy> copies) override {
    cuda::use_device(queue_.device);
    cuda::copy_words(queue_, copies.data(), static_cast<int>(copies.size()));
  }

  void run(const std::function<void()>& issue) override {
    cuda::use_device(queue_.device);
    try {
      issue();
    } catch (...) {
      if (link_) link_->abort();
      throw;
    }
    check(cudaStreamSynchronize(queue_.stream), "a step");
    if (link_) link_->check_answered();
  }

  void prepare_repeatable(int64_t key, const std::function<void()>& issue) override {
    if (!options_.graphs || recordings_.contains(key)) return;
    cuda::use_device(queue_.device);
    if (recordings_.size() == kMaxRecordings)
      recordings_.erase(std::ranges::min_element(recordings_, {}, [](auto& entry) { return entry.second.last_used; }));
    recordings_.emplace(key, record(*link_, issue));
  }

  void run_repeatable(int64_t key, const std::function<void()>& issue,
                      const std::function<void()>& meanwhile) override {
    if (!options_.graphs) {
      return run([&] {
        issue();
        meanwhile();
      });
    }
    prepare_repeatable(key, issue);
    Recording& recording = recordings_.at(key);
    recording.last_used = ++replays_;
    const auto launch = [&] {
      cuda::use_device(queue_.device);
      check(cudaGraphLaunch(recording.graph.get(), queue_.stream), "launching a graph");
    };
    std::future<void> launcher;
    run([&] {
      if (launches_block_) {
        launcher = std::async(std::launch::async, launch);
      } else {
        launch();
      }
      for (const auto& exchange : recording.exchanges) link_->answer(exchange, !launches_block_);
      if (launches_block_) launcher.get();
      meanwhile();
    });
  }

  void mark(Branch branch) override {
    check(cudaEventRecord(sides_[static_cast<int>(branch)].forked.get(), queue_.stream), "a branch");
  }

  void fork(Branch branch, const std::function<void()>& issue) override {
    SideStream& side = sides_[static_cast<int>(branch)];
    check(cudaStreamWaitEvent(side.stream.get(), side.forked.get()), "a branch");
    const cuda::Queue outer = std::exchange(queue_, side.queue);
    try {
      issue();
    } catch (...) {
      queue_ = outer;
      throw;
    }
    queue_ = outer;
    check(cudaEventRecord(side.ended.get(), side.stream.get()), "a branch");
    side.open = true;
  }

  void join(Branch branch) override {
    SideStream& side = sides_[static_cast<int>(branch)];
    if (std::exchange(side.open, false)) check(cudaStreamWaitEvent(queue_.stream, side.ended.get()), "a branch");
  }

  void embed(const Step& step, const Matrix& table, int first_token, float scale, Rows out) override {
    cuda::embed(queue_, step, table, first_token, scale, out);
  }
  void linear(const Matrix& matrix, const LinearInput& input, Rows out) override {
    cuda::linear(queue_, matrix, input, out);
  }
  void rms_norm(Rows x, const float* weight, float epsilon, Rows out) override {
    cuda::add_and_norm(queue_, {}, 0, x, weight, epsilon, out);
  }
  void add_and_norm(Rows x, float scale, Rows residual, const float* weight, float epsilon, Rows out) override {
    cuda::add_and_norm(queue_, x, scale, residual, weight, epsilon, out);
  }
  void mean_squares(Rows x, int whole_width, Rows means) override { cuda::mean_squares(queue_, x, whole_width, means); }
  void clear(Rows out) override { cuda::clear(queue_, out); }
  void sigmoid_gate(Rows gates, Rows x) override { cuda::sigmoid_gate(queue_, gates, x); }
  void gather(Rows x, const int32_t* indices, Rows out) override { cuda::gather(queue_, x, indices, out); }
  void gather_and_add(Rows x, const int32_t* indices, Rows out) override {
    cuda::gather_and_add(queue_, x, indices, out);
  }
  void transform_heads(const Step& step, std::initializer_list<TransformedHeads> parts) override {
    cuda::transform_heads(queue_, step, parts.begin(), static_cast<int>(parts.size()));
  }
  void compress(const Step& step, const Compression& compression, Rows out) override {
    cuda::compress(queue_, step, compression, out);
  }
  void remember(const Step& step, const RecentRows& rows) override { cuda::remember(queue_, step, rows); }
  void indexer_top_k(const Step& step, const IndexerTopK& selection) override {
    cuda::indexer_top_k(queue_, step, selection);
  }
  void attend(const Step& step, const Attention& attention, Rows queries, Rows out) override {
    cuda::attend(queue_, step, attention, queries, out);
  }
  void attend_mla(const Step& step, const Attention& attention, const MlaHeads& heads, Rows queries,
                  Rows out) override {
    step.split([&](const StepSegment& segment) { return cuda::suits_expansion(queue_, attention, heads, segment); },
               [&](const Step& part, int first) {
                 cuda::attend_expanded(queue_, part, attention.from_row(first), heads, queries.rows(first, part.count),
                                       out.rows(first, part.count));
               },
               [&](const Step& part, int first) {
                 Backend::attend_mla(part, attention.from_row(first),
                                     {heads.key_up, heads.value_up, heads.absorbed.rows(first, part.count)},
                                     queries.rows(first, part.count), out.rows(first, part.count));
               });
  }
  void causal_conv(const Step& step, const CausalConv& conv, Rows out) override {
    cuda::causal_conv(queue_, step, conv, out);
  }
  void delta_rule(const Step& step, const DeltaRule& rule, Rows out) override {
    cuda::delta_rule(queue_, step, rule, out);
  }
  void mix_residuals(Rows block_output, const HyperConnection& connection, Rows residuals, Rows mixes,
                     Rows out) override {
    cuda::mix_residuals(queue_, block_output, connection, residuals, mixes, out);
  }
  void add_and_norm_each(Rows block_output, Rows gates, Rows residuals, const float* weight, float epsilon,
                         Rows out) override {
    cuda::add_and_norm_each(queue_, block_output, gates, residuals, weight, epsilon, out);
  }
  void gate_and_sum(Rows gates, Rows residuals, Rows out) override {
    cuda::gate_and_sum(queue_, gates, residuals, out);
  }
  void recall(const Recall& recall, Rows residuals) override { cuda::recall(queue_, recall, residuals); }
  void route(const Step& step, const Router& router, Rows logits, Pick* picks) override {
    cuda::route(queue_, step, router, logits, picks);
  }
  void add_experts_to(const ExpertTable& table, Rows x, const Pick* picks,
                      const std::function<Rows()>& get_out) override {
    const cuda::LateRows out{[](const void* get) { return (*static_cast<const std::function<Rows()>*>(get))(); },
                             &get_out};
    cuda::add_experts(queue_, table, x, picks, out, reinterpret_cast<unsigned long long*>(expert_bytes_.get()));
  }
  uint64_t expert_bytes_used() override {
    uint64_t bytes = 0;
    run([&] { copy(&bytes, expert_bytes_.get(), sizeof bytes); });
    return bytes;
  }
  void sample(Rows logits, const SampleSpec* specs, Sample* samples) override {
    cuda::sample(queue_, logits, specs, samples);
  }

 private:
  Recording record(cuda::FlagLink& link, const std::function<void()>& issue) {
    Recording recording;
    check(cudaStreamBeginCapture(queue_.stream, cudaStreamCaptureModeRelaxed), "capturing a graph");
    link.record_into(&recording.exchanges);
    issue();
    link.record_into(nullptr);
    cudaGraph_t graph = nullptr;
    check(cudaStreamEndCapture(queue_.stream, &graph), "capturing a graph");
    const Owned<cudaGraph_t> owner(graph, cudaGraphDestroy);
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, graph, cudaGraphInstantiateFlagUseNodePriority), "preparing a graph");
    recording.graph.reset(executable);
    check(cudaGraphUpload(executable, queue_.stream), "preparing a graph");
    return recording;
  }

  // Under CUDA_LAUNCH_BLOCKING, a sanitizer or a profiler, launching a graph returns only when it has run, so it
  // cannot be launched by the thread that it waits for. This launches one that waits briefly, and sees.
  bool probe_blocking_launches() {
    constexpr double kWaitSeconds = 0.1;
    cuda::FlagLink link(*this, queue_, {.tokens = 1, .hidden = 4}, kWaitSeconds);
    const Rows row = cuda::Queue(queue_).take_rows(1, 4);
    const Recording recording = record(link, [&] {
      link.send(row, nullptr, 0);
      link.receive(nullptr, row, nullptr);
    });
    const double start = monotonic_seconds();
    check(cudaGraphLaunch(recording.graph.get(), queue_.stream), "launching a graph");
    const bool blocked = monotonic_seconds() - start >= kWaitSeconds;
    link.abort();
    check(cudaStreamSynchronize(queue_.stream), "a first graph");
    return blocked;
  }

  GpuOptions options_;
  cudaDeviceProp properties_{};
  GpuKernels kernels_;
  Owned<cudaStream_t> stream_;
  cuda::Queue queue_;
  Buffer scratch_;
  Buffer expert_bytes_;
  std::unique_ptr<cuda::FlagLink> link_;  // null before reserve()
  std::unique_ptr<H2dLink> h2d_;
  std::vector<SideStream> sides_;
  std::map<int64_t, Recording> recordings_;
  uint64_t replays_ = 0;
  bool launches_block_ = false;
  std::mutex staging_mutex_;
  std::vector<SharedBlock> idle_staging_;
};

}  // namespace

std::unique_ptr<cuda::QueuedBackend> cuda::make_backend(int device, const GpuOptions& options) {
  return std::make_unique<CudaBackend>(device, options);
}

}  // namespace tandem
