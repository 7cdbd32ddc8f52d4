#pragma once

#include <cstddef>
#include <optional>
#include <string>

namespace tandem {

// The all-reduce of tensor parallelism. One object serves all ranks, each of which calls it from its own thread.
class Collectives {
 public:
  virtual ~Collectives() = default;

  [[nodiscard]] virtual std::string description() const = 0;

  // An operation of that rank's back end, which every rank issues in the same order. It leaves all with the same sums,
  // bit for bit. `values` is aligned to 16 bytes, and `count` is a multiple of four.
  virtual void all_reduce(int rank, float* values, size_t count) = 0;

  // These two are safe from any thread.

  // Ends every wait, for good. Sums mean nothing afterwards.
  virtual void abort() = 0;
  // The rank that others are waiting for, if there is one and it is known.
  [[nodiscard]] virtual std::optional<int> straggler() const = 0;
};

// The first of `ranks` whose progress(rank) is least, unless all are level.
template <class Progress>
std::optional<int> furthest_behind(int ranks, const Progress& progress) {
  int last = 0;
  bool level = true;
  for (int rank = 1; rank < ranks; ++rank) {
    level = level && progress(rank) == progress(0);
    if (progress(rank) < progress(last)) last = rank;
  }
  return level ? std::nullopt : std::optional(last);
}

}  // namespace tandem
