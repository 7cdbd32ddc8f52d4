#pragma once

#include <algorithm>
#include <climits>

namespace tandem {

struct AttentionWork {
  double operations = 0;
  double bytes = 0;  // of the KV cache, where tokens of one step share their reading

  AttentionWork& operator+=(const AttentionWork& other) {
    operations += other.operations;
    bytes += other.bytes;
    return *this;
  }
};

// What a layer spends on one kind of key, for the floor and for `tandem plan`.
struct AttentionCost {
  double operations = 0;  // for one token and one key
  int key_bytes = 0;
  int ratio = 1;            // tokens for each key
  int most_keys = INT_MAX;  // that a token sees
  bool is_window = false;   // so neighbouring tokens see nearly the same keys
  bool is_state = false;    // recurrent state counts as one key, which a step's tokens share

  // Of `count` tokens from `position` on.
  [[nodiscard]] AttentionWork of(int position, int count) const {
    const auto pairs_before = [&](double tokens) {
      const double growing = std::min(tokens, 1.0 * most_keys * ratio);
      return growing * (growing + 1) / 2 / ratio + (tokens - growing) * most_keys;
    };
    const double end = 1.0 * position + count;
    const double keys = std::min(end / ratio, is_window ? most_keys + count - 1.0 : 1.0 * most_keys * count);
    return {operations * (pairs_before(end) - pairs_before(position)), (is_state ? 1 : keys) * key_bytes};
  }
};

}  // namespace tandem
