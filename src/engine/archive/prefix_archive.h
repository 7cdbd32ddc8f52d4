#pragma once

#include <atomic>
#include <mutex>

#include "engine/archive/errands.h"
#include "engine/archive/job_thread.h"
#include "engine/archive/state_port.h"
#include "kv_cache/prefix_folder.h"
#include "kv_cache/prefix_names.h"

namespace tandem {

// The prefix cache's copy on disk. One thread saves what finished sequences have computed, and another brings back what
// new ones need. Both leave the cache itself to the engine's thread, through errands, a page at a time.
//
// Its functions are for the engine's thread, which must call close() at the end.
class PrefixArchive {
 public:
  // The folder, the instance and the scheduler must outlive it. `wake` is as for Errands.
  PrefixArchive(PrefixFolder& folder, Instance& instance, Scheduler& scheduler, std::function<void()> wake);

  // `tokens` is all that the sequence has computed.
  void save(const std::string& salt, std::span<const int32_t> tokens, int prompt_tokens);
  // Starts to bring what the disk has of the prompt into the cache. Returns false if the cache has it all already.
  bool restore(const Request& request, CancelFlag cancel);
  // How many restores have ended since the last call. They end in the order in which they began.
  int take_restored() { return std::exchange(restored_, 0); }
  // Removes this model's files.
  void flush();

  [[nodiscard]] bool has_errands() const { return errands_.any(); }
  // While a restore is under way, it goes on for up to `seconds`.
  void run_errands(double seconds);
  // Waits for the saves, but not for long.
  void finish_saving();
  void close() { errands_.close(); }

 private:
  using Kind = StatePort::Kind;

  // The full pages of a sequence.
  struct Prefix {
    std::string salt;
    std::vector<int32_t> tokens;
  };
  class Files;

  void save_popular_experts();
  void write(const Prefix& prefix, const std::vector<bool>& snapshots, int flushes);
  void read(const Prefix& prefix, size_t known_pages, size_t reusable_pages, const CancelFlag& cancel);

  PrefixFolder& folder_;
  Instance& instance_;
  std::string popular_experts_name_;
  double popular_experts_saved_ = -INFINITY;
  bool has_news_of_experts_ = false;
  StatePort port_;
  PrefixNames names_;
  Errands errands_;
  int restoring_ = 0;
  int restored_ = 0;
  std::atomic<int> flushes_ = 0;
  std::mutex writing_;       // held for each change to the folder
  bool is_failing_ = false;  // on the writer's thread: the latest write failed, and the log has said so
  JobThread writer_;
  JobThread reader_;
};

}  // namespace tandem
