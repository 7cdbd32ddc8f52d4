#pragma once

#include "backend/cuda/launchers.h"

namespace tandem::cuda {

// In pinned host memory. Exchanges are numbered from 1, and each side writes only its own cache line.
struct Doorbell {
  static constexpr uint64_t kAborted = ~uint64_t{0};

  alignas(128) uint64_t requested;  // by the GPU
  uint64_t timed_out;
  alignas(128) uint64_t answered;  // by the host; kAborted ends every wait
  // By the GPU, in the two lists in turn. Each is its list's number, times kMaxExperts, plus an expert. So they need no
  // fence and no flag.
  alignas(128) uint64_t guesses[2][kMaxGuesses];
};

// In GPU memory, so that a replayed graph goes on counting.
struct ExchangeCounter {
  uint64_t exchange;
  uint64_t guess_lists;
  unsigned blocks_done;
  unsigned given_up;
};

// The addresses that the hand-off kernels use. FlagLink owns the memory.
struct Mailbox {
  Doorbell* doorbell;
  ExchangeCounter* counter;
  float* x;  // this and the rest are in pinned host memory, with dense rows
  Pick* picks;
  float* result;
};

void post_guesses(Queue queue, const Mailbox& mailbox, const Pick* guesses, int count);

// Copies x and its picks to the mailbox, then rings.
void post_request(Queue queue, const Mailbox& mailbox, Rows x, const Pick* picks, int pick_count);

// Waits for the answer, at most `seconds`, then adds the result to `out`.
void add_answer(Queue queue, const Mailbox& mailbox, double seconds, Rows out);

}  // namespace tandem::cuda
