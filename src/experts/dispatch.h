#pragma once

#include "backend/backend.h"
#include "experts/store.h"

namespace tandem {

// Has each picked expert computed where the store keeps it, with the CPU and the GPU working at the same time.
class ExpertDispatch {
 public:
  // `device` runs the model, and may be `cpu` itself.
  ExpertDispatch(const ExpertStore& store, Backend& device, Backend& cpu) : store_(store), device_(device), cpu_(cpu) {}

  // Gets the CPU going. Whatever is issued before finish() overlaps with its work.
  void start(int layer, Rows x, const Pick* picks);
  // Adds the experts' weighted outputs to `out`.
  void finish(int layer, Rows x, const Pick* picks, Rows out);

  // Spent on experts by the CPU so far.
  [[nodiscard]] double cpu_seconds() const { return cpu_seconds_; }

 private:
  const ExpertStore& store_;
  Backend& device_;
  Backend& cpu_;
  double cpu_seconds_ = 0;
};

}  // namespace tandem
