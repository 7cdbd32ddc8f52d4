#include "backend/cpu/attention.h"

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

namespace tandem::cpu {
namespace {

constexpr int kKeyTile = 32;
constexpr int kHeadsPerTask = 4;
constexpr int kMaxKeyDim = QueryBlock::kMaxKeyDim;

float peak_of(const float* values, int count) {
  float peak = 0;
  for (int i = 0; i < count; ++i) peak = std::max(peak, std::abs(values[i]));
  return peak;
}

void round_head(const HeadTransform& transform, float* values) {
  const int run = transform.rounded_run();
  for (float* end = values + transform.rounded_dims(); values < end; values += run) {
    const float peak = peak_of(values, run);
    for (int i = 0; i < run; ++i) values[i] = transform.round(values[i], peak);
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

void store_entry(const PagedCache& cache, std::byte* entry, int first, const float* values, int count) {
  for (int i = 0; i < count;) {
    if (first + i >= cache.fp8_width) {
      *cache.bf16_at(entry, first + i) = to_bf16(values[i]);
      ++i;
      continue;
    }
    const float scale = e4m3().scale_for(peak_of(values + i, kCacheScaleRun));
    *cache.scale_at(entry, first + i) = bits_of(scale) >> 23;
    for (const int end = i + kCacheScaleRun; i < end; ++i) *cache.code_at(entry, first + i) = to_e4m3(values[i], scale);
  }
}

// Some columns of an entry in BF16. They are in `room` unless the entry holds them so.
const Bf16* read_entry(const Kernels& kernels, const PagedCache& cache, std::byte* entry, int first, int count,
                       Bf16* room) {
  const int narrow = std::min(count, cache.fp8_width - first);
  if (narrow <= 0) return cache.bf16_at(entry, first);
  kernels.widen_entry(cache.code_at(entry, first), cache.scale_at(entry, first), narrow, room);
  std::copy_n(cache.bf16_at(entry, cache.fp8_width), count - narrow, room + narrow);
  return room;
}

void score_entries(const Kernels& kernels, const Step& step, const IndexerTopK& selection, int index, int first,
                   int count, float* scores) {
  const int heads = selection.heads();
  const Bf16* keys[kKeyTile] = {};
  float products[kMaxIndexHeads * kKeyTile];
  Bf16 room[kKeyTile][kIndexHeadDim];
  for (int key = 0; key < count; ++key) {
    std::byte* entry = selection.keys.entry(step, step.tokens[index].slot, first + key);
    keys[key] = read_entry(kernels, selection.keys, entry, 0, kIndexHeadDim, room[key]);
  }
  kernels.score_keys(selection.queries.row(index), heads, kIndexHeadDim, keys, count, products);
  std::fill_n(scores, count, 0);
  for (int head = 0; head < heads; ++head) {
    const float weight = selection.weight(index, head);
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

// Chooses a token's candidates from its scores, or gives the lowest score to the entries outside them.
void apply_candidates(const Candidates& candidates, int index, std::span<float> scores) {
  const int blocks = ceil_div(static_cast<int>(scores.size()), candidates.run);
  const auto scores_of = [&](int block) {
    return scores.subspan(static_cast<size_t>(block) * candidates.run, candidates.run);
  };
  if (candidates.chooses) {
    std::vector<float> best(blocks, INFINITY);
    for (int block = 0; block < blocks - 1; ++block) best[block] = std::ranges::max(scores_of(block));
    return keep_best(best.data(), blocks, candidates.keep,
                     candidates.blocks + static_cast<size_t>(index) * candidates.keep);
  }
  for (int block = 0; block < blocks - 1; ++block) {
    if (!candidates.has(index, block)) std::ranges::fill(scores_of(block), -INFINITY);
  }
}

// Points `rows` at some columns of each of these keys.
void read_keys(const Kernels& kernels, const Attention& attention, const VisibleKeys& visible, Range keys, int column,
               int width, const Bf16** rows, Bf16 (*room)[kMaxKeyDim]) {
  for (int key = keys.first; key < keys.end(); ++key, ++rows, ++room) {
    std::byte* row = visible.row(key);
    *rows = visible.in_window(key) ? reinterpret_cast<const Bf16*>(row) + column
                                   : read_entry(kernels, attention.entries, row, column, width, *room);
  }
}

// A task is a few heads of one token.
void attend_by_token(const Context& context, const Step& step, const Attention& attention, Rows queries, Rows out) {
  const Kernels& kernels = context.kernels;
  const int dim = attention.head_dim;
  const int key_dim = dim + attention.positional_dim;
  const int group = attention.heads / attention.kv_heads;
  const int tasks_per_group = ceil_div(group, kHeadsPerTask);
  // Neighbouring tasks are neighbouring tokens of one head, which share keys.
  context.pool.parallel_for(attention.kv_heads * step.count * tasks_per_group, [&](int task, int /*worker*/) {
    const int kv_head = task / tasks_per_group / step.count;
    const int index = task / tasks_per_group % step.count;
    const int head_in_group = task % tasks_per_group * kHeadsPerTask;
    const int first_head = kv_head * group + head_in_group;
    const int heads = std::min(kHeadsPerTask, group - head_in_group);
    float query[kHeadsPerTask * kMaxKeyDim];
    for (int head = 0; head < heads; ++head) {
      std::copy_n(queries.row(index) + (first_head + head) * dim, dim, query + head * key_dim);
      std::copy_n(attention.positional_query(index, first_head + head), attention.positional_dim,
                  query + head * key_dim + dim);
    }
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
      Bf16 room[kKeyTile][kMaxKeyDim];
      const auto read_rows = [&](int column, int width) {
        read_keys(kernels, attention, visible, {first, count}, column, width, rows, room);
      };
      read_rows(kv_head * dim, key_dim);
      kernels.score_keys(query, heads, key_dim, rows, count, scores);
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
      if (attention.value_column != 0) read_rows(attention.value_column + kv_head * dim, dim);
      kernels.mix_values(scores, heads, dim, rows, count, result);
    }
    for (int head = 0; head < heads; ++head) rescale(head, 1 / totals[head]);
  });
}

// Whether each token's keys are the first of the next token's.
bool sees_prefixes(const Attention& attention, const StepSegment& segment) {
  return attention.window.capacity == 0 && attention.entries.entries_at(segment.end() - 1) <= attention.most_entries();
}

// `rows` count the heads of one group, token after token.
void attend_block(const Kernels& kernels, const Step& step, const Attention& attention, int kv_head, Range rows,
                  Rows queries, Rows out) {
  constexpr int kKeys = QueryBlock::kKeys;
  const int dim = attention.head_dim;
  const int group = attention.heads / attention.kv_heads;
  const auto token_of = [&](int row) { return (rows.first + row) / group; };
  const auto head_of = [&](int row) { return kv_head * group + (rows.first + row) % group; };
  QueryBlock block;
  block.rows = rows.count;
  block.key_dim = dim + attention.positional_dim;
  block.value_dim = dim;
  block.scale = attention.scale;
  memset(block.queries, 0, block.key_dim * sizeof block.queries[0]);
  memset(block.sums, 0, dim * sizeof block.sums[0]);
  memset(block.scores, 0, sizeof block.scores);
  std::ranges::fill(block.peaks, -INFINITY);
  std::ranges::fill(block.totals, 0);
  std::ranges::fill(block.visible, 1);
  for (int row = 0; row < block.rows; ++row) {
    const float* query = queries.row(token_of(row)) + head_of(row) * dim;
    for (int i = 0; i < dim; ++i) block.queries[i][row] = query[i];
    for (int i = 0; i < attention.positional_dim; ++i)
      block.queries[dim + i][row] = attention.positional_query(token_of(row), head_of(row))[i];
    block.visible[row] = VisibleKeys(attention, step, token_of(row)).count();
    if (attention.sinks == nullptr) continue;
    block.peaks[row] = attention.sinks[head_of(row)];
    block.totals[row] = 1;
  }

  const VisibleKeys visible(attention, step, token_of(block.rows - 1));
  for (block.first_key = 0; block.first_key < visible.count(); block.first_key += kKeys) {
    const Bf16* keys[kKeys];
    Bf16 room[kKeys][kMaxKeyDim];
    const auto read_tile = [&](int column, int width) {
      const int count = std::min(kKeys, visible.count() - block.first_key);
      read_keys(kernels, attention, visible, {block.first_key, count}, column, width, keys, room);
      std::fill(keys + count, keys + kKeys, keys[0]);  // masked, but they must be finite
    };
    read_tile(kv_head * dim, block.key_dim);
    kernels.query_block.score(block, keys);
    kernels.query_block.soften(block);
    if (attention.value_column != 0) read_tile(attention.value_column + kv_head * dim, dim);
    kernels.query_block.mix(block, keys);
  }

  for (int row = 0; row < block.rows; ++row) {
    float* result = out.row(token_of(row)) + head_of(row) * dim;
    const float factor = 1 / block.totals[row];
    for (int i = 0; i < dim; ++i) result[i] = block.sums[i][row] * factor;
  }
}

// For a step of one segment. A block stays within a span of rows that share their keys.
void attend_in_blocks(const Context& context, const Step& step, const Attention& attention, Rows queries, Rows out) {
  const int rows = step.count * (attention.heads / attention.kv_heads);
  const int span = sees_prefixes(attention, *step.segments) ? rows : rows / step.count;
  const int blocks_per_span = ceil_div(span, QueryBlock::kRows);
  const int blocks = rows / span * blocks_per_span;
  // The last tokens see the most keys, so they go first.
  context.pool.parallel_for(attention.kv_heads * blocks, [&](int task, int /*worker*/) {
    const int block = blocks - 1 - task % blocks;
    const int in_span = block % blocks_per_span * QueryBlock::kRows;
    const Range block_rows{block / blocks_per_span * span + in_span, std::min(QueryBlock::kRows, span - in_span)};
    attend_block(context.kernels, step, attention, task / blocks, block_rows, queries, out);
  });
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
    const int dim = transform.head_dim;
    if (transform.bias != nullptr) context.kernels.add_scaled(transform.bias, 1, x.width, row);
    for (float* head = row; head < row + x.width; head += dim) {
      if (transform.norm_bias != nullptr) {
        const float mean = std::reduce(head, head + dim) / static_cast<float>(dim);
        for (int i = 0; i < dim; ++i) head[i] -= mean;
      }
      if (transform.mean_squares.data != nullptr) {
        const float factor = 1 / std::sqrt(*transform.mean_squares.row(index) + transform.epsilon);
        for (int i = 0; i < dim; ++i) head[i] *= factor * transform.norm_weight[head - row + i];
      } else if (transform.normalize) {
        context.rms_norm(head, dim, transform.norm_weight, transform.epsilon, head);
      }
      if (transform.norm_bias != nullptr) context.kernels.add_scaled(transform.norm_bias, 1, dim, head);
      for (int pair = 0; pair < rope.pairs; ++pair) rope.rotate(head, pair, cosines[pair], sines[pair]);
      if (transform.starts_rounding_with_hadamard()) hadamard(head, dim);
      round_head(transform, head);
    }
    if (transform.cache.ratio > 0) {
      store_entry(transform.cache, transform.cache.entry(step, token.slot, token.position / ratio),
                  transform.cache_column, row, x.width);
    }
    if (transform.copy != nullptr)
      std::transform(row, row + x.width, transform.copy + static_cast<size_t>(index) * x.width, to_bf16);
  });
}

void indexer_top_k(const Context& context, const Step& step, const IndexerTopK& selection) {
  const auto select = [&](int index, const auto& for_each_tile) {
    const int entries = selection.keys.entries_at(step.tokens[index].position);
    if (entries <= selection.keep) return;
    std::vector<float> scores(entries);
    for_each_tile(ceil_div(entries, kKeyTile), [&](int tile, int /*worker*/) {
      const int first = tile * kKeyTile;
      score_entries(context.kernels, step, selection, index, first, std::min(kKeyTile, entries - first),
                    &scores[first]);
    });
    if (selection.candidates.narrow(entries)) apply_candidates(selection.candidates, index, scores);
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
  constexpr int kLeastTokens = 16;
  constexpr int kLeastRows = 24;
  const auto fills_blocks = [&](const StepSegment& segment) {
    const int sharers = attention.heads / attention.kv_heads * (sees_prefixes(attention, segment) ? segment.rows : 1);
    return context.kernels.query_block.score != nullptr && segment.rows >= kLeastTokens && sharers >= kLeastRows;
  };
  const auto with = [&](auto kernel) {
    return [&, kernel](const Step& part, int first) {
      kernel(context, part, attention.from_row(first), queries.rows(first, part.count), out.rows(first, part.count));
    };
  };
  step.split(fills_blocks, with(attend_in_blocks), with(attend_by_token));
}

}  // namespace tandem::cpu
