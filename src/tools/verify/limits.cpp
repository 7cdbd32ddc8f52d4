#include "tools/verify/limits.h"

#include <algorithm>

#include "engine/startup/floor.h"

namespace tandem {
namespace {

// Inputs of float matrices are rounded to BF16 at most. Those of the others are rounded to 8 bits on the CPU.
constexpr double kFloatBlock = 0.03;
constexpr double kIntegerBlock = 0.25;
constexpr double kFloatLogprob = 0.1;
constexpr double kIntegerLogprob = 0.5;
// The least difference in a key or value can move it to the next FP8 code, which is an eighth away.
constexpr double kFp8Attention = 0.1;

bool is_float(Format format) {
  return format == Format::kBf16 || format == Format::kF16 || format == Format::kF32 || format == Format::kFp8 ||
         format == Format::kFp8Rows || format == Format::kMxfp8;
}

}  // namespace

Limits limits_for(const RankModel& model) {
  const bool float_experts = std::ranges::all_of(model.parts->experts.formats(), is_float);
  Limits limits{.attention = model.parts->state.has_fp8_values() ? kFp8Attention : kFloatBlock,
                .feed_forward = float_experts ? kFloatBlock : kIntegerBlock,
                .logprob = kFloatLogprob};
  for_each_product(model, [&](const Matrix& matrix, bool is_lm_head) {
    if (is_float(matrix.format)) return;
    if (is_lm_head) {
      limits.logprob = kIntegerLogprob;
    } else {
      limits.attention = limits.feed_forward = kIntegerBlock;
    }
  });
  return limits;
}

}  // namespace tandem
