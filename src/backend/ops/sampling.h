#pragma once

// What sampling takes and gives for one row of logits.

#include <cmath>
#include <cstdint>

#include "base/portable.h"

namespace tandem {

inline constexpr int kMaxTopLogprobs = 64;

// logit <- (logit > 0 ? logit / repetition : logit * repetition) + bias. At most one edit per token.
struct LogitEdit {
  int32_t token;
  float repetition;
  float bias;

  [[nodiscard]] TANDEM_INLINE float apply(float logit) const {
    return (logit > 0 ? logit / repetition : logit * repetition) + bias;
  }
};

// In order: edits, the mask, temperature, then top-k, top-p and min-p, each judged on the whole distribution. Tokens
// that tie at a cut all stay.
struct SampleSpec {
  int32_t given_token = -1;  // if not negative, nothing is drawn and this token is scored
  float temperature = 0;
  int32_t top_k = 0;  // 0 for all
  float top_p = 1;
  float min_p = 0;
  int32_t top_count = 0;  // how many of the likeliest tokens to report
  uint64_t seed = 0;      // differs for every draw
  const LogitEdit* edits = nullptr;
  int32_t edit_count = 0;
  const uint32_t* allowed = nullptr;  // optional: a bit for each token that may be drawn, the lowest first

  // The token with the highest logit / temperature + noise is a fair draw.
  [[nodiscard]] TANDEM_INLINE float gumbel_noise(int token) const {
    uint64_t z = seed + 0x9e3779b97f4a7c15ULL * (static_cast<uint64_t>(token) + 1);
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ULL;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebULL;
    // Small values of `uniform` decide the draw, and floats are dense there.
    const float uniform = lesser((static_cast<float>((z ^ (z >> 31)) >> 16) + 0.5F) * 0x1p-48F, 1 - 0x1p-24F);
    return -logf(-log1pf(-uniform));
  }
};

struct TokenLogprob {
  int32_t token;
  float logprob;  // before edits and temperature
};

struct Sample {
  TokenLogprob chosen;  // its token is -1 if the logits were not finite, or edits and mask left nothing to draw
  TokenLogprob top[kMaxTopLogprobs];
};

}  // namespace tandem
