#include "backend/cpu/attention.h"

#include <algorithm>
#include <numeric>
#include <vector>

namespace tandem::cpu {
namespace {

constexpr int kKeyTile = 32;
constexpr int kHeadsPerTask = 4;

void round_runs(float* values, int count, int run, MiniFloat type) {
  for (float* end = values + count; values < end; values += run) {
    float peak = 0;
    for (int i = 0; i < run; ++i) peak = std::max(peak, std::abs(values[i]));
    const float scale = type.scale_for(peak);
    for (int i = 0; i < run; ++i) values[i] = type.round(values[i], scale);
  }
}

void hadamard(float* values, int count) {
  for (int distance = 1; distance < count; distance *= 2) {
    for (int i = 0; i < count; ++i) {
      if ((i & distance) != 0) continue;
      const float other = values[i + distance];
      values[i + distance] = values[i] - other;
      values[i] += other;
    }
  }
  const float scale = 1 / std::sqrt(static_cast<float>(count));
  for (int i = 0; i < count; ++i) values[i] *= scale;
}

void score_entries(const Kernels& kernels, const Step& step, const Selection& selection, int index, int first,
                   int count, float* scores) {
  const int heads = selection.head_weights.width;
  const Bf16* keys[kKeyTile] = {};
  float products[kMaxIndexHeads * kKeyTile];
  for (int key = 0; key < count; ++key) keys[key] = selection.keys.entry(step, step.tokens[index].slot, first + key);
  kernels.score_keys(selection.queries.row(index), heads, kIndexHeadDim, keys, count, products);
  std::fill_n(scores, count, 0);
  for (int head = 0; head < heads; ++head) {
    const float weight = selection.head_weights.row(index)[head];
    for (int key = 0; key < count; ++key) scores[key] += weight * std::max(products[head * count + key], 0.0F);
  }
  // A NaN would break the ordering.
  std::replace_if(scores, scores + count, [](float score) { return std::isnan(score); }, -INFINITY);
}

void keep_best(const float* scores, int count, int keep, int32_t* selected) {
  std::vector<int32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::nth_element(order.begin(), order.begin() + keep, order.end(),
                   [&](int a, int b) { return scores[a] > scores[b] || (scores[a] == scores[b] && a < b); });
  std::copy_n(order.begin(), keep, selected);
  std::sort(selected, selected + keep);
}

}  // namespace

void transform_heads(const Context& context, const Step& step, const HeadTransform& transform, Rows x) {
  const Rope& rope = transform.rope;
  const int ratio = std::max(transform.cache.ratio, 1);
  context.for_each(x.count, x.width, [&](int index) {
    const StepToken& token = step.tokens[index];
    if ((token.position + 1) % ratio != 0) return;
    float cosines[kMaxHeadDim / 2];
    float sines[kMaxHeadDim / 2];
    for (int pair = 0; pair < rope.pairs; ++pair) {
      sincosf(rope.angle(token.position + 1 - ratio, pair), &sines[pair], &cosines[pair]);
    }
    float* row = x.row(index);
    for (float* head = row; head < row + x.width; head += transform.head_dim) {
      if (transform.normalize)
        context.rms_norm(head, transform.head_dim, transform.norm_weight, transform.epsilon, head);
      for (int pair = 0; pair < rope.pairs; ++pair) rope.rotate(head, pair, cosines[pair], sines[pair]);
      if (transform.rounding == HeadRounding::kFp8BeforeRope) round_runs(head, rope.first, 64, e4m3());
      if (transform.rounding == HeadRounding::kHadamardFp4) {
        hadamard(head, transform.head_dim);
        round_runs(head, transform.head_dim, 32, e2m1());
      }
    }
    const auto store = [&](Bf16* target) {
      for (int i = 0; i < x.width; ++i) target[i] = to_bf16(row[i]);
    };
    if (transform.cache.ratio > 0) {
      store(transform.cache.entry(step, token.slot, token.position / ratio) + transform.cache_column);
    }
    if (transform.copy != nullptr) store(transform.copy + static_cast<size_t>(index) * x.width);
  });
}

void select_entries(const Context& context, const Step& step, const Selection& selection) {
  const auto select = [&](int index, const auto& for_each_tile) {
    const int entries = selection.keys.entries_at(step.tokens[index].position);
    if (entries <= selection.keep) return;
    std::vector<float> scores(entries);
    for_each_tile(ceil_div(entries, kKeyTile), [&](int tile, int /*worker*/) {
      const int first = tile * kKeyTile;
      score_entries(context.kernels, step, selection, index, first, std::min(kKeyTile, entries - first),
                    &scores[first]);
    });
    keep_best(scores.data(), entries, selection.keep, selection.selected + static_cast<size_t>(index) * selection.keep);
  };
  // Workers share out the tokens, or the entries when there are too few tokens.
  if (step.count < context.pool.size()) {
    for (int index = 0; index < step.count; ++index) {
      select(index, [&](int tiles, const auto& body) { context.pool.parallel_for(tiles, body); });
    }
    return;
  }
  context.pool.parallel_for(step.count, [&](int index, int worker) {
    select(index, [&](int tiles, const auto& body) {
      for (int tile = 0; tile < tiles; ++tile) body(tile, worker);
    });
  });
}

void attend(const Context& context, const Step& step, const Attention& attention, Rows queries, Rows out) {
  const Kernels& kernels = context.kernels;
  const int dim = attention.head_dim;
  const int group = attention.heads / attention.kv_heads;
  const int tasks_per_group = ceil_div(group, kHeadsPerTask);
  // Neighbouring tasks are neighbouring tokens of one head, which share keys.
  context.pool.parallel_for(attention.kv_heads * step.count * tasks_per_group, [&](int task, int /*worker*/) {
    const int kv_head = task / tasks_per_group / step.count;
    const int index = task / tasks_per_group % step.count;
    const int head_in_group = task % tasks_per_group * kHeadsPerTask;
    const int first_head = kv_head * group + head_in_group;
    const int heads = std::min(kHeadsPerTask, group - head_in_group);
    float* result = out.row(index) + first_head * dim;
    std::fill_n(result, heads * dim, 0);
    const auto rescale = [&](int head, float factor) {
      for (int i = 0; i < dim; ++i) result[head * dim + i] *= factor;
    };

    // A running softmax, which starts with the sink as a key whose value is zero.
    float peaks[kHeadsPerTask];
    float totals[kHeadsPerTask];
    for (int head = 0; head < heads; ++head) {
      peaks[head] = attention.sinks != nullptr ? attention.sinks[first_head + head] : -INFINITY;
      totals[head] = attention.sinks != nullptr ? 1 : 0;
    }
    const VisibleKeys visible(attention, step, index);
    for (int first = 0; first < visible.count(); first += kKeyTile) {
      const int count = std::min(kKeyTile, visible.count() - first);
      const Bf16* rows[kKeyTile];
      float scores[kHeadsPerTask * kKeyTile];
      for (int key = 0; key < count; ++key) rows[key] = visible.row(first + key) + kv_head * dim;
      kernels.score_keys(queries.row(index) + first_head * dim, heads, dim, rows, count, scores);
      for (int head = 0; head < heads; ++head) {
        float* row = scores + head * count;
        float peak = peaks[head];
        for (int key = 0; key < count; ++key) {
          row[key] *= attention.scale;
          peak = std::max(peak, row[key]);
        }
        if (peak > peaks[head]) {
          const float decay = std::exp(peaks[head] - peak);
          rescale(head, decay);
          totals[head] *= decay;
          peaks[head] = peak;
        }
        totals[head] += kernels.exponentiate(row, count, peak);
      }
      for (int key = 0; key < count; ++key) rows[key] += attention.value_column;
      kernels.mix_values(scores, heads, dim, rows, count, result);
    }
    for (int head = 0; head < heads; ++head) rescale(head, 1 / totals[head]);
  });
}

}  // namespace tandem::cpu
