#include "base/thread_pool.h"

#include <utility>

#include "base/spin.h"

namespace tandem {

ThreadPool::ThreadPool(Workers groups) : groups_(std::move(groups)) {
  std::vector<int> processors;
  for (const WorkerGroup& group : groups_)
    processors.insert(processors.end(), group.processors.begin(), group.processors.end());
  workers_ = std::vector<Worker>(processors.size());
  Range members;
  for (const WorkerGroup& group : groups_) {
    members = {members.end(), static_cast<int>(group.processors.size())};
    for (int worker = members.first; worker < members.end(); ++worker) workers_[worker].group = members;
  }
  for (int worker = 1; worker < size(); ++worker) {
    threads_.emplace_back([this, worker, processor = processors[worker]] {
      pin_current_thread(processor);
      serve(worker);
    });
  }
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  wake();
  for (auto& thread : threads_) thread.join();
}

void ThreadPool::pin_caller() const { pin_current_thread(groups_[0].processors[0]); }

void ThreadPool::wake() {
  epoch_ += 2;
  epoch_.notify_all();
}

void ThreadPool::hand_out(Range tasks, Range workers) {
  const auto start = [&](int64_t index) { return tasks.first + static_cast<int>(tasks.count * index / workers.count); };
  for (int index = 0; index < workers.count; ++index) {
    workers_[workers.first + index].next.store(start(index), std::memory_order_relaxed);
    workers_[workers.first + index].end = start(index + 1);
  }
}

void ThreadPool::run(std::span<const int> ends, const void* context, Call call) {
  const int count = ends.back();
  if (count <= 1 || size() == 1) {
    for (int task = 0; task < count; ++task) call(context, task, 0);
    return;
  }
  if (ends.size() == groups_.size()) {
    Range tasks;
    Range group;
    for (const int end : ends) {
      tasks = {tasks.end(), end - tasks.end()};
      group = workers_[group.end()].group;
      hand_out(tasks, group);
    }
  } else {
    hand_out({0, count}, {0, size()});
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
  const Range group = workers_[worker].group;
  try {
    for (int distance = 0; distance < size(); ++distance) {
      const int from_group = distance < group.count ? (worker - group.first + distance) % group.count : distance;
      Worker& owner = workers_[(group.first + from_group) % size()];
      while (owner.next.load(std::memory_order_relaxed) < owner.end && !failed_.load(std::memory_order_relaxed)) {
        const int task = owner.next.fetch_add(1, std::memory_order_relaxed);
        if (task < owner.end) call_(context_, task, worker);
      }
    }
  } catch (...) {
    if (!failed_.exchange(true)) failure_ = std::current_exception();
  }
}

void ThreadPool::serve(int worker) {
  for (uint32_t epoch = 0; !stopping_;) {
    epoch = await_change(epoch_, epoch);
    if (epoch % 2 == 0) continue;
    workers_[worker].busy = true;
    if (epoch_ == epoch) drain(worker);
    workers_[worker].busy.store(false, std::memory_order_release);
  }
}

}  // namespace tandem
