#pragma once

#include <vector>

#include "backend/backend.h"
#include "backend/cuda/offload/hand_off.h"

namespace tandem::cuda {

// A HostLink over polled flags in pinned RAM, which lets one CUDA graph hold a whole step although the CPU works in
// every layer. It owns a mailbox with room for the largest step's [tokens, hidden] in each direction. The thread that
// runs a step also does the host's part of it.
class FlagLink final : public HostLink {
 public:
  struct Exchange {
    Work work;
    int rows;
    int width;
    Anticipation anticipate;
    int guesses;
  };

  // `queue` is the back end's, which changes within a branch.
  FlagLink(Backend& memory, const Queue& queue, const StepLimits& limits, double wait_seconds);

  void send_guesses(const Pick* guesses, int count) override;
  void send(Rows x, const Pick* picks, int picks_per_token) override;
  void receive(Work work, Rows out, Anticipation anticipate) override;

  // While `recording` is set, receive() appends to it rather than doing the work: a graph is being captured.
  void record_into(std::vector<Exchange>* recording) { recording_ = recording; }

  // Waits for the GPU's next request and answers it. With `watch_stream`, a GPU fault ends the wait early.
  void answer(const Exchange& exchange, bool watch_stream);

  // Ends the GPU's waits for good, after a failure on the host.
  void abort();

  // Throws if the GPU went on without an answer.
  void check_answered() const;

 private:
  template <class Condition>
  void await(const Condition& holds, bool watch_stream) const;

  const Queue& queue_;
  double wait_seconds_;
  Buffer pinned_;
  Buffer counter_;
  Mailbox mailbox_{};
  uint64_t exchange_ = 0;
  uint64_t guess_lists_ = 0;
  int sent_guesses_ = 0;
  std::vector<Exchange>* recording_ = nullptr;
};

}  // namespace tandem::cuda
