#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <optional>
#include <thread>
#include <vector>

namespace tandem {

// A thread for each rank. Unlike a pool's tasks, their jobs all run at once, and so may wait for each other.
class Team {
 public:
  using Job = std::function<void(int rank)>;

  // The caller of a job is rank 0, and pins itself. `release` is called when a rank first fails, and must end the
  // others' waits for it.
  Team(const std::vector<int>& processors, std::function<void()> release);
  ~Team();
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  // Returns when every rank has. Throws the first failure, which names its rank if there are several.
  void run(const Job& job);
  // The one rank that has not finished the current job, if all others have. From any thread.
  [[nodiscard]] std::optional<int> straggler() const;

 private:
  void serve(int rank);
  void attempt(int rank);

  std::function<void()> release_;
  const Job* job_ = nullptr;  // null once the threads are to end
  alignas(128) std::atomic<uint32_t> started_{0};
  alignas(128) std::atomic<uint32_t> unfinished_{0};
  std::vector<std::atomic<uint32_t>> finished_;  // jobs, by rank
  std::atomic<bool> failed_{false};
  std::exception_ptr failure_;
  std::vector<std::jthread> threads_;
};

}  // namespace tandem
