#pragma once

#include <deque>
#include <memory>

#include "backend/collectives.h"
#include "backend/cpu/kernels.h"
#include "base/team.h"
#include "base/thread_pool.h"
#include "engine/memory_plan.h"

namespace tandem {

// What one rank runs on.
struct Station {
  Station(Workers workers, const cpu::Kernels& kernels);

  Backend& device() const { return gpu ? *gpu : *cpu; }

  ThreadPool pool;
  std::unique_ptr<Backend> cpu;
  std::unique_ptr<Backend> gpu;  // null without one
};

// The workers and GPUs that the options ask for, with a thread for each rank. It knows no model.
class Hardware {
 public:
  // Starts the workers.
  explicit Hardware(const EngineOptions& options);
  // Opens the GPUs, if any are to be used, and connects the ranks.
  void connect(const EngineOptions& options);

  // One thread at a time may call these two. That thread acts as rank 0, and as worker 0 of rank 0's pool.
  void pin_caller() { stations_.front().pool.pin_caller(); }
  // Runs the job on every rank's own thread, in parallel, and waits for all of them.
  void on_ranks(const Team::Job& job) { team_.run(job); }

  [[nodiscard]] bool has_gpus() const { return stations_.front().gpu != nullptr; }
  [[nodiscard]] const cpu::Kernels& cpu_kernels() const { return kernels_; }
  // These three are indexed by rank.
  [[nodiscard]] const std::vector<Workers>& workers() const { return workers_; }
  std::deque<Station>& stations() { return stations_; }
  [[nodiscard]] std::vector<MemoryOnHand> memory_on_hand() const;
  // Null where the model is not split.
  [[nodiscard]] Collectives* collectives() const { return collectives_.get(); }
  // The rank that the others are waiting for, if there is one. From any thread.
  [[nodiscard]] std::optional<int> straggler() const;

 private:
  const cpu::Kernels& kernels_;
  std::vector<Workers> workers_;
  size_t ranks_on_each_gpu_;
  std::unique_ptr<Collectives> collectives_;
  std::deque<Station> stations_;
  Team team_;
};

}  // namespace tandem
