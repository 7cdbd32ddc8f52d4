#pragma once

#include <algorithm>
#include <cstddef>

#include "backend/cpu/kernels.h"
#include "base/thread_pool.h"

namespace tandem::cpu {

// What every CPU operation needs: the workers, and the kernels for this processor. It owns neither.
struct Context {
  ThreadPool& pool;
  const Kernels& kernels;

  // Calls body(index) for each index in [0, count), in tasks large enough to be worth handing out when one call
  // touches `values_each` values.
  template <class Body>
  void for_each(int count, int values_each, const Body& body) const {
    constexpr int kValuesPerTask = 8192;
    const int run = std::max(1, kValuesPerTask / values_each);
    pool.parallel_for(ceil_div(count, run), [&](int task, int /*worker*/) {
      for (int index = task * run; index < std::min(count, (task + 1) * run); ++index) body(index);
    });
  }

  [[nodiscard]] float inverse_rms(const float* x, int length, float epsilon) const {
    return 1 / std::sqrt(kernels.dot(x, x, length) / static_cast<float>(length) + epsilon);
  }

  // `weight` is optional, and `out` may be `x`.
  void rms_norm(const float* x, int length, const float* weight, float epsilon, float* out) const {
    const float factor = inverse_rms(x, length, epsilon);
    for (int i = 0; i < length; ++i) out[i] = x[i] * factor * (weight != nullptr ? weight[i] : 1);
  }
};

}  // namespace tandem::cpu
