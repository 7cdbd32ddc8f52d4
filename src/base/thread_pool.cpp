#include "base/thread_pool.h"

#include <immintrin.h>

#include <utility>

#include "base/clock.h"
#include "base/topology.h"

namespace tandem {
namespace {

constexpr double kSpinSeconds = 0.005;  // outlasts the GPU's part of a decode step
constexpr int kSpinsPerYield = 256;     // lets the server's other threads have a core

}  // namespace

ThreadPool::ThreadPool(std::vector<int> processors) : processors_(std::move(processors)), workers_(processors_.size()) {
  for (int worker = 1; worker < size(); ++worker) threads_.emplace_back([this, worker] { serve(worker); });
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  wake();
  for (auto& thread : threads_) thread.join();
}

void ThreadPool::pin_caller() const { pin_current_thread(processors_[0]); }

void ThreadPool::wake() {
  epoch_ += 2;
  epoch_.notify_all();
}

void ThreadPool::run(int count, const void* context, Call call) {
  if (count <= 1 || size() == 1) {
    for (int task = 0; task < count; ++task) call(context, task, 0);
    return;
  }
  for (int64_t worker = 0; worker < size(); ++worker) {
    workers_[worker].next.store(static_cast<int>(count * worker / size()), std::memory_order_relaxed);
    workers_[worker].end = static_cast<int>(count * (worker + 1) / size());
  }
  context_ = context;
  call_ = call;
  ++epoch_;
  epoch_.notify_all();
  drain(0);

  // A worker raises `busy` before it checks the epoch, so after this it is either waited for or stays out.
  ++epoch_;
  for (const Worker& worker : workers_) {
    for (int spins = 1; worker.busy; ++spins) {
      _mm_pause();
      if (spins % kSpinsPerYield == 0) std::this_thread::yield();
    }
  }
  if (failed_) {
    failed_ = false;
    std::rethrow_exception(std::exchange(failure_, nullptr));
  }
}

void ThreadPool::drain(int worker) {
  try {
    for (int distance = 0; distance < size(); ++distance) {
      Worker& owner = workers_[(worker + distance) % size()];
      while (owner.next.load(std::memory_order_relaxed) < owner.end && !failed_.load(std::memory_order_relaxed)) {
        const int task = owner.next.fetch_add(1, std::memory_order_relaxed);
        if (task < owner.end) call_(context_, task, worker);
      }
    }
  } catch (...) {
    if (!failed_.exchange(true)) failure_ = std::current_exception();
  }
}

uint32_t ThreadPool::await_job(uint32_t seen) {
  const double deadline = monotonic_seconds() + kSpinSeconds;
  for (int spins = 1;; ++spins) {
    if (const uint32_t epoch = epoch_; epoch != seen) return epoch;
    _mm_pause();
    if (spins % kSpinsPerYield != 0) continue;
    if (monotonic_seconds() < deadline) {
      std::this_thread::yield();
    } else {
      epoch_.wait(seen);
    }
  }
}

void ThreadPool::serve(int worker) {
  pin_current_thread(processors_[worker]);
  for (uint32_t epoch = 0; !stopping_;) {
    epoch = await_job(epoch);
    if (epoch % 2 == 0) continue;
    workers_[worker].busy = true;
    if (epoch_ == epoch) drain(worker);
    workers_[worker].busy.store(false, std::memory_order_release);
  }
}

}  // namespace tandem
