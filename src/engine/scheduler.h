#pragma once

#include <deque>
#include <map>
#include <memory>
#include <random>
#include <span>
#include <vector>

#include "engine/batch.h"
#include "engine/generator.h"

namespace tandem {

// Decides what each step holds, first come first served, and tells requests their results. It is plain bookkeeping.
// When pages run out, the newest running request gives its own up, and is computed again later.
class Scheduler {
 public:
  // The pages must hold any one request.
  Scheduler(int slots, int pages, int step_tokens);

  void add(Request request, EventSink sink, CancelFlag cancel);
  [[nodiscard]] bool idle() const { return running_.empty() && waiting_.empty(); }

  // Has no segments only if the scheduler is then idle. It is valid until complete().
  Batch next_batch();
  void complete(std::span<const Sample> samples);

  void fail_all(const std::string& reason);

  [[nodiscard]] int free_pages() const { return static_cast<int>(free_pages_.size()); }

 private:
  struct Sequence {
    Request request;  // its prompt grows by each generated token
    EventSink sink;
    CancelFlag cancel;
    int prompt_tokens = 0;
    std::mt19937_64 seeds;
    std::map<int32_t, int> generated_counts;
    int next_to_score = 0;
    std::vector<TokenScore> prompt_scores;

    int computed = 0;  // tokens whose attention state is stored
    int slot = -1;
    std::vector<int32_t> pages;
    int in_step = 0;  // tokens
    int scored_in_step = 0;
    bool finished = false;

    [[nodiscard]] int length() const { return static_cast<int>(request.prompt.size()); }
    [[nodiscard]] int generated() const { return length() - prompt_tokens; }
    [[nodiscard]] bool draws_in_step() const {
      return computed + in_step == length() && request.sampling.max_new_tokens > 0;
    }
  };

  bool take_pages(Sequence& sequence);
  void release(Sequence& sequence);
  void drop_finished();
  void grow_running();
  bool admit_one();
  static void add_to_batch(Sequence& sequence, int first_row, Batch& batch);
  static std::vector<LogitEdit> edits_for(const Sequence& sequence);
  static void advance(Sequence& sequence, std::span<const Sample> samples);

  int step_tokens_;
  std::vector<int> free_slots_;
  std::vector<int32_t> free_pages_;
  std::deque<std::unique_ptr<Sequence>> waiting_;
  std::vector<std::unique_ptr<Sequence>> running_;  // oldest first
};

}  // namespace tandem
