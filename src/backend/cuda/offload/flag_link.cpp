#include "backend/cuda/offload/flag_link.h"

#include <immintrin.h>

#include <atomic>
#include <utility>

#include "base/clock.h"
#include "base/error.h"

namespace tandem::cuda {

FlagLink::FlagLink(Backend& memory, const Queue& queue, const StepLimits& limits, double wait_seconds)
    : queue_(queue), wait_seconds_(wait_seconds), counter_(memory.allocate(sizeof(ExchangeCounter))) {
  const size_t row_bytes = sizeof(float) * limits.hidden;
  Layout layout;
  layout.add(sizeof(Doorbell));
  const size_t x = layout.add(row_bytes * limits.tokens);
  const size_t result = layout.add(row_bytes * limits.tokens);
  const size_t picks = layout.add(sizeof(Pick) * limits.picks * limits.tokens);
  pinned_ = memory.allocate_mapped(layout.bytes());
  mailbox_ = {.doorbell = reinterpret_cast<Doorbell*>(pinned_.get()),
              .counter = reinterpret_cast<ExchangeCounter*>(counter_.get()),
              .x = reinterpret_cast<float*>(pinned_.get() + x),
              .picks = reinterpret_cast<Pick*>(pinned_.get() + picks),
              .result = reinterpret_cast<float*>(pinned_.get() + result)};
}

void FlagLink::send_guesses(const Pick* guesses, int count) {
  post_guesses(queue_, mailbox_, guesses, sent_guesses_ = count);
}

void FlagLink::send(Rows x, const Pick* picks, int picks_per_token) {
  post_request(queue_, mailbox_, x, picks, x.count * picks_per_token);
}

void FlagLink::receive(Work work, Rows out, Anticipation anticipate) {
  const int guesses = anticipate ? std::exchange(sent_guesses_, 0) : 0;
  Exchange exchange{std::move(work), out.count, out.width, std::move(anticipate), guesses};
  if (recording_ != nullptr) {
    recording_->push_back(std::move(exchange));
  } else {
    answer(exchange, true);
  }
  add_answer(queue_, mailbox_, wait_seconds_, out);
}

template <class Condition>
void FlagLink::await(const Condition& holds, bool watch_stream) const {
  constexpr int kSpinsPerCheck = 1 << 16;
  const double deadline = monotonic_seconds() + wait_seconds_;
  for (unsigned spins = 1; !holds(); ++spins) {
    _mm_pause();
    if (spins % kSpinsPerCheck != 0) continue;
    if (const cudaError_t status = watch_stream ? cudaStreamQuery(queue_.stream) : cudaSuccess;
        status != cudaErrorNotReady) {
      check(status, "a step");
    }
    if (monotonic_seconds() > deadline) {
      fail("the GPU sent the CPU no work for {} s; check `nvidia-smi`, or raise --watchdog-timeout", wait_seconds_);
    }
  }
}

void FlagLink::answer(const Exchange& exchange, bool watch_stream) {
  ++exchange_;
  const auto is_requested = [this] {
    return std::atomic_ref(mailbox_.doorbell->requested).load(std::memory_order_acquire) >= exchange_;
  };
  int guesses[kMaxGuesses];
  if (exchange.guesses > 0) ++guess_lists_;
  for (int i = 0; i < exchange.guesses; ++i) {
    const std::atomic_ref posted(mailbox_.doorbell->guesses[guess_lists_ % 2][i]);
    await([&] { return posted / kMaxExperts == guess_lists_; }, watch_stream);
    guesses[i] = static_cast<int>(posted % kMaxExperts);
  }
  if (exchange.guesses > 0) exchange.anticipate(std::span(guesses, exchange.guesses), is_requested);
  await(is_requested, watch_stream);
  exchange.work({mailbox_.x, exchange.rows, exchange.width, exchange.width}, mailbox_.picks,
                {mailbox_.result, exchange.rows, exchange.width, exchange.width});
  std::atomic_ref(mailbox_.doorbell->answered).store(exchange_, std::memory_order_release);
}

void FlagLink::abort() { std::atomic_ref(mailbox_.doorbell->answered).store(Doorbell::kAborted); }

void FlagLink::check_answered() const {
  if (std::atomic_ref(mailbox_.doorbell->timed_out).load() != 0) {
    fail("the GPU waited {} s for the CPU's experts; free the CPU, or raise --watchdog-timeout", wait_seconds_);
  }
}

}  // namespace tandem::cuda
