#include <algorithm>
#include <bit>
#include <cmath>
#include <complex>
#include <numeric>

#include "backend/fixture.h"

namespace tandem::test {
namespace {

struct Chunk {
  int slot;
  int position;
  int count;
};

// Two sequences whose pages are shuffled. `Table` holds a row for each slot and index.
class AttentionOps : public BackendTest {
 protected:
  static constexpr int kSlots = 2;
  static constexpr int kPagesPerSlot = 160;
  using Table = std::array<Floats, kSlots>;

  Step make_step(const std::vector<Chunk>& chunks) {
    if (page_table.empty()) {
      page_table.resize(size_t{kSlots} * kPagesPerSlot);
      std::iota(page_table.begin(), page_table.end(), 0);
      std::ranges::shuffle(page_table, random);
    }
    tokens.clear();
    segments.clear();
    int limit = 0;
    for (const auto& [slot, position, count] : chunks) {
      for (int i = 0; i < count; ++i) tokens.push_back({0, position + i, slot, i, count - 1 - i});
      segments.push_back({count, slot, position});
      limit = std::max(limit, position + count);
    }
    return {.tokens = upload(tokens),
            .count = static_cast<int>(tokens.size()),
            .position_limit = limit,
            .page_table = upload(page_table),
            .pages_per_slot = kPagesPerSlot,
            .segments = segments.data(),
            .segment_count = static_cast<int>(segments.size())};
  }

  Table random_table(int rows, int width) {
    return {normal_bf16(static_cast<size_t>(rows) * width), normal_bf16(static_cast<size_t>(rows) * width)};
  }

  // After make_step(). What the table does not cover is NaN.
  PagedCache upload_cache(const Table& entries, int width, int ratio) {
    const size_t page_values = static_cast<size_t>(kPageTokens / ratio) * width;
    std::vector<Bf16> pages(page_values * page_table.size(), to_bf16(NAN));
    for (size_t slot = 0; slot < kSlots; ++slot) {
      for (size_t i = 0; i < entries[slot].size(); ++i) {
        pages[page_table[slot * kPagesPerSlot + i / page_values] * page_values + i % page_values] =
            to_bf16(entries[slot][i]);
      }
    }
    return {reinterpret_cast<std::byte*>(upload(pages)), page_values * sizeof(Bf16), width, ratio};
  }

  // Filled by the back end, with values that FP8 holds exactly. Each run of 64 has a size of its own.
  PagedCache fill_fp8_cache(Table& entries, int width, int fp8_width) {
    PagedCache cache{.width = width, .ratio = 1, .fp8_width = fp8_width};
    cache.page_bytes = static_cast<size_t>(cache.entry_bytes()) * kPageTokens;
    cache.base = upload(Bytes(cache.page_bytes * kSlots * kPagesPerSlot, std::byte{0xff}));
    for (Floats& values : entries) {
      for (size_t i = 0; i < values.size(); ++i) {
        values[i] = std::ldexp(std::clamp(std::round(4 * values[i]), -15.0F, 15.0F), static_cast<int>(i / 64 % 3) - 3);
      }
    }
    const int count = static_cast<int>(entries[0].size()) / width;
    for (const int slot : {0, 1}) {
      const Step step = make_step({{slot, 0, count}});
      const Rows rows = upload_rows(entries[slot], width);
      backend->run([&] {
        backend->transform_heads(
            step, {{{.head_dim = std::gcd(fp8_width, 512), .cache = cache}, rows.columns(0, fp8_width)}});
        if (width == fp8_width) return;
        backend->transform_heads(step, {{{.head_dim = width - fp8_width, .cache = cache, .cache_column = fp8_width},
                                         rows.columns(fp8_width, width - fp8_width)}});
      });
    }
    return cache;
  }

  RecentRows empty_ring(int capacity, int row_bytes) {
    const size_t slot_bytes = static_cast<size_t>(capacity) * row_bytes;
    return {upload(std::vector(kSlots * slot_bytes, std::byte{0xff})), slot_bytes, capacity, row_bytes};
  }

  // The rows of the current step's tokens.
  Floats rows_of_step(const Table& table, int width) {
    Floats rows;
    for (const StepToken& token : tokens) {
      const float* row = &table[token.slot][static_cast<size_t>(token.position) * width];
      rows.insert(rows.end(), row, row + width);
    }
    return rows;
  }

  static void append_attended(const Attention& shape, const float* query, const std::vector<const float*>& keys,
                              const Floats& sinks, std::vector<double>& out, const float* positional = nullptr) {
    const int dim = shape.head_dim;
    for (int head = 0; head < shape.heads; ++head, query += dim, positional += shape.positional_dim) {
      const int column = head / (shape.heads / shape.kv_heads) * dim;
      std::vector<double> sums(dim);
      double total = sinks.empty() ? 0 : std::exp(sinks[head]);
      for (const float* key : keys) {
        const double score =
            std::inner_product(positional, positional + shape.positional_dim, key + shape.kv_heads * dim, 0.0);
        const double weight = std::exp(shape.scale * std::inner_product(query, query + dim, key + column, score));
        total += weight;
        for (int i = 0; i < dim; ++i) sums[i] += weight * key[shape.value_column + column + i];
      }
      for (const double sum : sums) out.push_back(sum / total);
    }
  }

  // Their products are exact, and often equal.
  Floats small_integers(size_t count) {
    Floats values = normal(count, 0.6F);
    for (float& value : values) value = std::round(value);
    return values;
  }

  static std::vector<double> index_scores(const float* queries, std::span<const float> weights, const Floats& keys,
                                          size_t entries) {
    std::vector<double> scores(entries);
    for (size_t cell = 0; cell < entries * weights.size(); ++cell) {
      const size_t head = cell % weights.size();
      const size_t entry = cell / weights.size();
      const float* query = &queries[head * kIndexHeadDim];
      scores[entry] += weights[head] * std::max(0.0, std::inner_product(query, query + kIndexHeadDim,
                                                                        &keys[entry * kIndexHeadDim], 0.0));
    }
    return scores;
  }

  // In ascending order. Of equals, the earlier wins.
  static std::vector<int32_t> best_of(const std::vector<double>& scores, size_t count) {
    std::vector<int32_t> order(scores.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater{}, [&](int entry) { return scores[entry]; });
    order.resize(std::min(count, order.size()));
    std::ranges::sort(order);
    return order;
  }

  void expect_attention(const Step& step, const Attention& attention, const Floats& queries,
                        const std::vector<double>& expected) {
    const int width = attention.heads * attention.head_dim;
    const Rows input = upload_rows(queries, width);
    const Rows out = poisoned_rows(step.count, width);
    backend->run([&] { backend->attend(step, attention, input, out); });
    EXPECT_LT(worst_row_error(download_rows(out), expected, attention.head_dim), multiplies_in_bf16() ? 0.006 : 2e-5)
        << attention.heads << " heads of " << attention.head_dim << ", " << step.count << " tokens";
  }

  std::vector<int32_t> page_table;
  std::vector<StepToken> tokens;
  std::vector<StepSegment> segments;
};

// On a GPU, the steps take in turn: one key; splits by length; whole tiles beside a short segment; a prompt's splits
// beside a decoded row; and two prompts that start inside a page and inside a tile.
TEST_P(AttentionOps, GroupedHeadsSeeTheirWholePast) {
  for (const auto& [heads, kv_heads, dim] : {std::array{4, 2, 64}, {9, 3, 48}, {20, 1, 128}, {2, 2, 256}}) {
    for (const auto& chunks : {std::vector<Chunk>{{1, 0, 1}},
                               {{0, 1300, 1}, {1, 31, 2}},
                               {{1, 0, 290}, {0, 127, 3}},
                               {{1, 700, 1}, {0, 1571, 37}},
                               {{0, 63, 66}, {1, 1024, 5}}}) {
      const Step step = make_step(chunks);
      const size_t width = size_t{2} * kv_heads * dim;
      const Table entries = random_table(step.position_limit, width);
      const Attention attention{heads,
                                kv_heads,
                                dim,
                                kv_heads * dim,
                                2 / std::sqrt(static_cast<float>(dim)),
                                nullptr,
                                {},
                                upload_cache(entries, width, 1)};
      const Floats queries = normal_bf16(tokens.size() * heads * dim);
      std::vector<double> expected;
      for (size_t i = 0; i < tokens.size(); ++i) {
        std::vector<const float*> keys(tokens[i].position + 1);
        for (size_t p = 0; p < keys.size(); ++p) keys[p] = &entries[tokens[i].slot][p * width];
        append_attended(attention, &queries[i * heads * dim], keys, {}, expected);
      }
      expect_attention(step, attention, queries, expected);
    }
  }
}

// Each row may be split, whole or left out of the splitting, in more rows than a warp has lanes.
TEST_P(AttentionOps, RowsOfManyLengthsDecodeTogether) {
  constexpr size_t kDim = 64;
  for (const int count : {45, 600}) {
    std::vector<Chunk> chunks(count);
    for (int i = 0; i < count; ++i) chunks[i] = {i % 2, i % 43 == 37 ? 3000 + i : i * i % 70, 1};
    const Step step = make_step(chunks);
    const Table entries = random_table(step.position_limit, 2 * kDim);
    const Attention attention{2, 1, kDim, kDim, 0.25F, nullptr, {}, upload_cache(entries, 2 * kDim, 1)};
    const Floats queries = normal_bf16(tokens.size() * 2 * kDim);
    std::vector<double> expected;
    for (size_t i = 0; i < tokens.size(); ++i) {
      std::vector<const float*> keys(tokens[i].position + 1);
      for (size_t p = 0; p < keys.size(); ++p) keys[p] = &entries[tokens[i].slot][p * 2 * kDim];
      append_attended(attention, &queries[i * 2 * kDim], keys, {}, expected);
    }
    expect_attention(step, attention, queries, expected);
  }
}

// The expected values make every head's keys and values, as the published models do.
TEST_P(AttentionOps, MlaEqualsAttentionOverExpandedHeads) {
  constexpr size_t kHeads = 3;
  constexpr size_t kLatent = 160;
  constexpr size_t kDim = 128;
  constexpr size_t kPositional = 64;
  constexpr size_t kWidth = kLatent + kPositional;
  for (const Format format : {Format::kBf16, Format::kFp8Rows}) {
    const TestMatrix key_up = TestMatrix::random(format, kHeads * kLatent, kDim, random);
    const TestMatrix value_up = TestMatrix::random(format, kHeads * kDim, kLatent, random);
    const Step step = make_step({{1, 20, 2}, {0, 77, 515}});
    const Table entries = random_table(step.position_limit, kWidth);
    std::array<std::vector<Floats>, kSlots> expanded;  // each head's keys, the positional part, each head's values
    for (size_t i = 0; i < size_t{kSlots} * step.position_limit; ++i) {
      const float* latent = &entries[i % kSlots][i / kSlots * kWidth];
      Floats& row = expanded[i % kSlots].emplace_back(kHeads * kDim);
      for (size_t cell = 0; cell < key_up.values.size(); ++cell)
        row[cell / kDim / kLatent * kDim + cell % kDim] += key_up.values[cell] * latent[cell / kDim % kLatent];
      row.insert(row.end(), latent + kLatent, latent + kWidth);
      for (const double value : value_up.times(latent, 0, kHeads * kDim)) row.push_back(static_cast<float>(value));
    }
    const Floats queries = normal_bf16(tokens.size() * kHeads * kDim);
    const Floats rotated = normal_bf16(tokens.size() * kHeads * kPositional);
    const Attention shape{.heads = kHeads,
                          .kv_heads = kHeads,
                          .head_dim = kDim,
                          .value_column = kHeads * kDim + kPositional,
                          .scale = 0.07F,
                          .positional_dim = kPositional};
    std::vector<double> expected;
    for (size_t i = 0; i < tokens.size(); ++i) {
      std::vector<const float*> keys(tokens[i].position + 1);
      for (size_t p = 0; p < keys.size(); ++p) keys[p] = expanded[tokens[i].slot][p].data();
      append_attended(shape, &queries[i * kHeads * kDim], keys, {}, expected, &rotated[i * kHeads * kPositional]);
    }
    const Attention attention{.heads = kHeads,
                              .kv_heads = 1,
                              .head_dim = kLatent,
                              .scale = shape.scale,
                              .entries = upload_cache(entries, kWidth, 1),
                              .positional_dim = kPositional,
                              .positional_queries = upload_rows(rotated, kHeads * kPositional)};
    const MlaHeads heads{upload_matrix(key_up), upload_matrix(value_up), poisoned_rows(step.count, kHeads * kLatent)};
    const Rows rows = upload_rows(queries, kHeads * kDim);
    backend->run([&] { backend->attend_mla(step, attention, heads, rows, rows); });
    // Three roundings to BF16 of 0.2% each, of which one moves the scores.
    EXPECT_LT(worst_row_error(download_rows(rows), expected, kDim), multiplies_in_bf16() ? 0.015 : 2e-5)
        << name_of(format);
  }
}

TEST_P(AttentionOps, LatentAndGroupedHeadsReadBothKindsOfCache) {
  constexpr int kKeep = 70;
  const std::vector<Chunk> long_segment{{0, 126, 3}, {1, 0, 210}};  // a block for each multiprocessor of any GPU
  for (const auto& [heads, kv_heads, dim, positional] :
       {std::array{20, 1, 512, 64}, {3, 1, 128, 32}, {12, 2, 128, 0}}) {
    const int width = positional > 0 ? dim + positional : 2 * kv_heads * dim;
    for (const bool fp8 : {false, true}) {
      Table entries = random_table(300, width);
      make_step({});
      const PagedCache cache =
          fp8 ? fill_fp8_cache(entries, width, width - positional) : upload_cache(entries, width, 1);
      for (const auto& chunks : {std::vector<Chunk>{{0, 299, 1}}, {{1, 0, 90}, {0, 126, 3}}, long_segment}) {
        const Step step = make_step(chunks);
        const Floats queries = normal_bf16(tokens.size() * heads * dim);
        const Floats rotated = normal_bf16(tokens.size() * heads * positional, 2);
        Attention attention{heads, kv_heads, dim, positional > 0 ? 0 : kv_heads * dim, 0.12F, nullptr, {}, cache};
        attention.positional_dim = positional;
        std::vector<int32_t> selected;
        std::vector<double> expected;
        for (size_t i = 0; i < tokens.size(); ++i) {
          std::vector<int32_t> chosen(tokens[i].position + 1);
          std::iota(chosen.begin(), chosen.end(), 0);
          std::ranges::shuffle(chosen, random);
          if (positional > 0 && chosen.size() > kKeep) chosen.resize(kKeep);
          std::vector<const float*> keys;
          keys.reserve(chosen.size());
          for (const int entry : chosen) keys.push_back(&entries[tokens[i].slot][entry * width]);
          append_attended(attention, &queries[i * heads * dim], keys, {}, expected,
                          rotated.data() + i * heads * positional);
          chosen.resize(kKeep);
          selected.insert(selected.end(), chosen.begin(), chosen.end());
        }
        if (positional > 0) {
          attention.positional_queries = upload_rows(rotated, heads * positional);
          attention.selected = upload(selected);
          attention.max_selected = kKeep;
        }
        expect_attention(step, attention, queries, expected);
      }
    }
  }
}

// More keys than the latent kernel finds addresses for at once, and more heads than one of its blocks takes.
TEST_P(AttentionOps, ManyHeadsShareALongLatentPast) {
  constexpr int kHeads = 66;
  constexpr size_t kWidth = 512;
  const Step step = make_step({{1, 430, 105}});
  const Table entries = random_table(step.position_limit, kWidth);
  const Attention attention{kHeads, 1, kWidth, 0, 0.1F, nullptr, {}, upload_cache(entries, kWidth, 1)};
  const Floats queries = normal_bf16(tokens.size() * kHeads * kWidth);
  const Rows rows = upload_rows(queries, kHeads * kWidth);
  backend->run([&] { backend->attend(step, attention, rows, rows); });
  for (const int row : {0, 18, 81, 82, 104}) {
    std::vector<const float*> keys(tokens[row].position + 1);
    for (size_t p = 0; p < keys.size(); ++p) keys[p] = &entries[1][p * kWidth];
    std::vector<double> expected;
    append_attended(attention, &queries[kWidth * kHeads * row], keys, {}, expected);
    EXPECT_LT(worst_row_error(download_rows(rows.rows(row, 1)), expected, kWidth), multiplies_in_bf16() ? 0.006 : 2e-5);
  }
}

// A first token attends to itself alone, so its output is its value as the cache holds it.
TEST_P(AttentionOps, AnFp8CacheTiesToEvenUnderAScaleForEachRun) {
  const Step step = make_step({{0, 0, 1}});
  PagedCache cache{.page_bytes = 1 << 15, .width = 128, .ratio = 1, .fp8_width = 128};
  cache.base = upload(Bytes(cache.page_bytes * page_table.size()));
  Floats x{450, 34, 38, -0.003F, 0.0019F};
  Floats expected{448, 32, 40, -0x1p-8F, 0};
  x.resize(64);
  expected.resize(64);
  x.resize(128, 0.0019F);
  expected.resize(128, 0x1p-9F);
  const Rows rows = upload_rows(x, 128);
  const Rows queries = upload_rows(Floats(128), 128);
  backend->run([&] {
    backend->transform_heads(step, {{{.head_dim = 128, .cache = cache}, rows}});
    backend->attend(step, {.heads = 1, .kv_heads = 1, .head_dim = 128, .entries = cache}, queries, queries);
  });
  EXPECT_EQ(download_rows(queries), expected);
}

TEST_P(AttentionOps, BiasComesBeforeALayerNorm) {
  constexpr int kDim = 128;
  const Step step = make_step({{0, 0, 1}});
  const Floats x = normal(size_t{2} * kDim);
  Floats bias = normal(x.size());
  for (float& value : bias) value += 3;
  const Floats weight = normal(kDim);
  const Floats shift = normal(kDim);
  std::vector<double> expected(x.size());
  std::ranges::transform(x, bias, expected.begin(), std::plus{});
  for (auto head = expected.begin(); head != expected.end(); head += kDim) {
    const double mean = std::reduce(head, head + kDim) / kDim;
    const double variance = std::inner_product(head, head + kDim, head, 0.0) / kDim - mean * mean;
    for (int i = 0; i < kDim; ++i) head[i] = (head[i] - mean) / std::sqrt(variance + 0.5) * weight[i] + shift[i];
  }
  const Rows rows = upload_rows(x, 2 * kDim);
  const HeadTransform transform{.head_dim = kDim,
                                .normalize = true,
                                .norm_weight = upload(weight),
                                .epsilon = 0.5F,
                                .bias = upload(bias),
                                .norm_bias = upload(shift)};
  backend->run([&] { backend->transform_heads(step, {{transform, rows}}); });
  EXPECT_LT(relative_error(download_rows(rows), expected), 2e-6);
}

TEST_P(AttentionOps, WindowSinksAndSelectedEntriesHoldAcrossChunks) {
  constexpr int kDim = 512;
  constexpr int kHeads = 18;
  constexpr int kWindow = 40;
  constexpr int kKeep = 9;
  const Table keys = random_table(300, kDim);
  const Table entries = random_table(75, kDim);
  const Floats sinks = normal(kHeads, 3);
  const RecentRows ring = empty_ring(kWindow, kDim * sizeof(Bf16));
  for (const auto& chunks : {std::vector<Chunk>{{0, 0, 3}, {1, 0, 39}},
                             {{1, 39, 1}},
                             {{1, 40, 1}, {0, 3, 101}},
                             {{0, 104, 1}},
                             {{0, 105, 45}, {1, 41, 2}},
                             {{0, 150, 1}, {1, 43, 210}}}) {
    const Step step = make_step(chunks);
    const Floats fresh = rows_of_step(keys, kDim);
    std::vector<Bf16> rounded(fresh.size());
    std::ranges::transform(fresh, rounded.begin(), [](float value) { return to_bf16(value); });
    Attention attention{kHeads,
                        1,
                        kDim,
                        0,
                        0.08F,
                        upload(sinks),
                        ring.with_fresh(upload(rounded), kDim),
                        upload_cache(entries, kDim, 4),
                        nullptr,
                        kKeep};
    const Floats queries = normal_bf16(tokens.size() * kHeads * kDim);
    std::vector<int32_t> selected(tokens.size() * kKeep);
    std::vector<double> expected;
    for (size_t i = 0; i < tokens.size(); ++i) {
      const auto& [id, position, slot, before, after, tentative, unsettled] = tokens[i];
      std::vector<const float*> visible;
      for (int p = std::max(0, position - kWindow + 1); p <= position; ++p) visible.push_back(&keys[slot][p * kDim]);
      std::vector<int32_t> chosen((position + 1) / 4);
      std::iota(chosen.begin(), chosen.end(), 0);
      if (chosen.size() > kKeep) {
        std::ranges::shuffle(chosen, random);
        chosen.resize(kKeep);
        std::ranges::copy(chosen, &selected[i * kKeep]);
      }
      for (const int entry : chosen) visible.push_back(&entries[slot][entry * kDim]);
      append_attended(attention, &queries[i * kHeads * kDim], visible, sinks, expected);
    }
    attention.selected = upload(selected);
    expect_attention(step, attention, queries, expected);
    backend->run([&] { backend->remember(step, attention.window); });
  }
}

// Small integers make every score exact, and many of them equal.
TEST_P(AttentionOps, SelectionKeepsTheBestEntriesAndTheEarlierOfEquals) {
  constexpr int kKeep = 37;
  // One head leaves most scores zero, which is too many ties for the GPU's shortlist.
  for (const int heads : {1, 3, 64}) {
    for (const auto& chunks : {std::vector<Chunk>{{1, 20'000, 1}},
                               {{0, 140, 150}, {1, 4200, 2}},
                               {{1, 50, 1}, {0, 17'000, 19}},
                               {{1, 19'000, 1}, {0, 300, 1}}}) {
      const Step step = make_step(chunks);
      const int ratio = step.position_limit > 10'000 ? 2 : 4;
      const size_t values = static_cast<size_t>(step.position_limit / ratio) * kIndexHeadDim;
      const Table keys{small_integers(values), small_integers(values)};
      const Floats queries = small_integers(tokens.size() * heads * kIndexHeadDim);
      const Floats weights = small_integers(tokens.size() * heads);
      std::vector<int32_t> expected(tokens.size() * kKeep, -1);
      const IndexerTopK selection{upload_rows(queries, heads * kIndexHeadDim), upload_rows(weights, heads),
                                  upload_cache(keys, kIndexHeadDim, ratio), kKeep, upload(expected)};
      for (size_t i = 0; i < tokens.size(); ++i) {
        const std::vector<double> scores =
            index_scores(&queries[i * heads * kIndexHeadDim], std::span(weights).subspan(i * heads, heads),
                         keys[tokens[i].slot], (tokens[i].position + 1) / ratio);
        if (scores.size() > kKeep) std::ranges::copy(best_of(scores, kKeep), &expected[i * kKeep]);
      }
      backend->run([&] { backend->indexer_top_k(step, selection); });
      EXPECT_EQ(download(selection.selected, expected.size()), expected) << heads << " heads";
    }
  }
}

TEST_P(AttentionOps, ALaterIndexerPicksOnlyAmongAnEarlierOnesCandidates) {
  constexpr int kKeep = 37;
  constexpr int kRun = 8;
  constexpr int kBlocks = 9;
  for (const auto& chunks : {std::vector<Chunk>{{1, 20'003, 1}}, {{0, 30, 150}, {1, 4200, 2}}}) {
    const Step step = make_step(chunks);
    const size_t values = static_cast<size_t>(step.position_limit) * kIndexHeadDim;
    const Table keys{small_integers(values), small_integers(values)};
    const PagedCache cache = upload_cache(keys, kIndexHeadDim, 1);
    Candidates candidates{kRun, kBlocks, true, upload(std::vector(tokens.size() * kBlocks, -1))};
    std::vector<std::vector<int32_t>> chosen_blocks(tokens.size());
    for (const bool chooses : {true, false}) {
      const Floats queries = small_integers(tokens.size() * 4 * kIndexHeadDim);
      std::vector<int32_t> expected(tokens.size() * kKeep, -1);
      candidates.chooses = chooses;
      const IndexerTopK selection{
          upload_rows(queries, 4 * kIndexHeadDim), {}, cache, kKeep, upload(expected), candidates};
      for (size_t i = 0; i < tokens.size(); ++i) {
        std::vector<double> scores =
            index_scores(&queries[i * 4 * kIndexHeadDim], Floats(4, 1), keys[tokens[i].slot], tokens[i].position + 1);
        std::vector<double> by_block(ceil_div<size_t>(scores.size(), kRun));
        for (size_t entry = 0; entry < scores.size(); ++entry) {
          by_block[entry / kRun] = std::max(by_block[entry / kRun], scores[entry]);
          if (!chooses && !std::ranges::binary_search(chosen_blocks[i], entry / kRun)) scores[entry] = -1;
        }
        by_block.back() = INFINITY;
        chosen_blocks[i] = best_of(by_block, kBlocks);
        if (scores.size() > kKeep) std::ranges::copy(best_of(scores, kKeep), &expected[i * kKeep]);
      }
      backend->run([&] { backend->indexer_top_k(step, selection); });
      EXPECT_EQ(download(selection.selected, expected.size()), expected) << chooses;
    }
  }
}

TEST_P(AttentionOps, SelectedBlocksAndTheTailAfterThemAreSeen) {
  constexpr size_t kKeep = 21;
  for (const auto& [heads, kv_heads, dim, value_column] : {std::array{24, 2, 256, 512}, {16, 1, 512, 0}}) {
    for (const auto& chunks : {std::vector<Chunk>{{1, 1302, 1}, {0, 86, 1}}, {{0, 60, 70}, {1, 903, 3}}}) {
      const Step step = make_step(chunks);
      const size_t width = kv_heads * dim + value_column;
      const Table entries = random_table(step.position_limit, static_cast<int>(width));
      Attention attention{heads, kv_heads, dim, value_column,
                          0.1F,  nullptr,  {},  upload_cache(entries, static_cast<int>(width), 1)};
      const Floats queries = normal_bf16(tokens.size() * heads * dim);
      std::vector<int32_t> selected(tokens.size() * kKeep, -1);
      std::vector<double> expected;
      for (size_t i = 0; i < tokens.size(); ++i) {
        const Floats scores = normal((tokens[i].position + 1) / 4);
        const std::vector<int32_t> blocks = best_of({scores.begin(), scores.end()}, kKeep);
        if (scores.size() > kKeep) std::ranges::copy(blocks, &selected[i * kKeep]);
        std::vector<const float*> keys;
        for (int p = 0; p <= tokens[i].position; ++p) {
          if (p / 4 == std::ssize(scores) || std::ranges::binary_search(blocks, p / 4))
            keys.push_back(&entries[tokens[i].slot][p * width]);
        }
        append_attended(attention, &queries[i * heads * dim], keys, {}, expected);
      }
      attention.selected = upload(selected);
      attention.max_selected = kKeep;
      attention.block_shift = 2;
      expect_attention(step, attention, queries, expected);
    }
  }
}

TEST_P(AttentionOps, CompressionPoolsEachChannelAcrossChunks) {
  constexpr int kWidth = 144;
  for (const int ratio : {4, 128}) {
    const bool overlap = ratio == 4;
    const int channels = overlap ? 2 * kWidth : kWidth;
    const Table projections = random_table(300, 2 * channels);
    const Floats bias = normal(static_cast<size_t>(ratio) * channels);
    const RecentRows ring = empty_ring(overlap ? 8 : ratio, 2 * channels * sizeof(float));
    for (const auto& chunks :
         {std::vector<Chunk>{{0, 0, 5}, {1, 0, 127}}, {{1, 127, 1}, {0, 5, 253}}, {{1, 128, 131}}}) {
      const Step step = make_step(chunks);
      const Rows fresh = upload_rows(rows_of_step(projections, 2 * channels), 2 * channels);
      const Compression compression{ratio, kWidth, overlap, ring.with_fresh(fresh.data, fresh.stride), upload(bias)};
      const Rows out = poisoned_rows(step.count, kWidth);
      backend->run([&] {
        backend->compress(step, compression, out);
        backend->remember(step, compression.projections);
      });
      const Floats actual = download_rows(out);
      for (size_t cell = 0; cell < actual.size(); ++cell) {
        const StepToken& token = tokens[cell / kWidth];
        if (token.position % ratio != ratio - 1) continue;
        const int block = token.position + 1 - ratio;
        double sum = 0;
        double total = 0;
        for (int p = overlap ? std::max(0, block - ratio) : block; p <= token.position; ++p) {
          const size_t channel = cell % kWidth + (overlap && p >= block ? kWidth : 0);
          const float* row = &projections[token.slot][static_cast<size_t>(p) * 2 * channels];
          const double weight = std::exp(row[channels + channel] + bias[p % ratio * channels + channel]);
          sum += weight * row[channel];
          total += weight;
        }
        ASSERT_NEAR(actual[cell], sum / total, 1e-5) << "ratio " << ratio << ", position " << token.position;
      }
    }
  }
}

TEST_P(AttentionOps, HeadsAreNormalisedRotatedAndCachedAtTheirBlocksStart) {
  constexpr int kDim = 96;
  constexpr int kHeads = 5;
  constexpr int kPairs = 16;
  const Floats frequencies = normal(kPairs, 0.01F);
  const Floats weight = normal(kDim);
  for (const bool adjacent : {false, true}) {
    const Step step = make_step({{1, 507, 9}});
    const Floats x = normal(tokens.size() * kHeads * kDim, 5);
    const Rows rows = upload_rows(x, kHeads * kDim);
    const PagedCache cache = upload_cache({}, kHeads * kDim, 4);
    const HeadTransform transform{kDim,
                                  true,
                                  upload(weight),
                                  0.5F,
                                  {upload(frequencies), kPairs, kDim - 2 * kPairs, adjacent, 1.25F, -1},
                                  HeadRounding::kNone,
                                  cache};
    backend->run([&] { backend->transform_heads(step, {{transform, rows}}); });
    for (const int position : {507, 511, 515}) {
      std::vector<double> expected;
      for (int head = 0; head < kHeads; ++head) {
        const float* in = &x[((position - 507) * kHeads + head) * kDim];
        const double rms = std::sqrt(std::inner_product(in, in + kDim, in, 0.0) / kDim + 0.5);
        for (int i = 0; i < kDim; ++i) expected.push_back(in[i] / rms * weight[i]);
        double* rotated = &expected[expected.size() - size_t{2} * kPairs];
        for (int pair = 0; pair < kPairs; ++pair) {
          double& a = rotated[adjacent ? 2 * pair : pair];
          double& b = rotated[adjacent ? 2 * pair + 1 : pair + kPairs];
          const auto turned = std::complex(a, b) * std::polar(1.25, -(position - 3.0) * frequencies[pair]);
          a = turned.real();
          b = turned.imag();
        }
      }
      const Floats actual = download_rows(rows.rows(position - 507, 1));
      EXPECT_LT(relative_error(actual, expected), 2e-6);
      const std::byte* page = cache.base + page_table[kPagesPerSlot + position / kPageTokens] * cache.page_bytes;
      const auto cached =
          download(reinterpret_cast<const Bf16*>(page) + position % kPageTokens / 4 * cache.width, cache.width);
      for (int i = 0; i < cache.width; ++i) ASSERT_EQ(to_float(cached[i]), nearest_bf16(actual[i]));
    }
  }
}

TEST_P(AttentionOps, RopeAloneTurnsOnlyItsColumnsOfEveryToken) {
  constexpr int kDim = 48;
  constexpr int kFirst = 32;
  const Floats frequencies = normal(8, 0.01F);
  const Step step = make_step({{1, 507, 220}});
  const Floats x = normal(tokens.size() * 3 * kDim);
  std::vector<double> expected(x.begin(), x.end());
  for (size_t i = 0; i < x.size(); i += 2) {
    if (i % kDim < kFirst) continue;
    const size_t token = i / kDim / 3;
    const size_t pair = (i % kDim - kFirst) / 2;
    const double angle = 1.0 * tokens[token].position * frequencies[pair];
    const auto turned = std::complex(expected[i], expected[i + 1]) * std::polar(1.0, angle);
    expected[i] = turned.real();
    expected[i + 1] = turned.imag();
  }
  const Rows rows = upload_rows(x, 3 * kDim);
  const Rope rope{upload(frequencies), 8, kFirst, true};
  backend->run([&] { backend->transform_heads(step, {{{.head_dim = kDim, .rope = rope}, rows}}); });
  EXPECT_LT(relative_error(download_rows(rows), expected), 2e-6);
}

TEST_P(AttentionOps, TrainedRoundingTiesToEvenUnderPowerOfTwoScales) {
  const Step step = make_step({{0, 0, 1}});
  const auto rounded = [&](const Floats& x, HeadRounding rounding, int rope_first) {
    const Rows rows = upload_rows(x, 128);
    backend->run([&] {
      backend->transform_heads(step, {{{.head_dim = 128, .rope = {.first = rope_first}, .rounding = rounding}, rows}});
    });
    return download_rows(rows);
  };
  // The peak of 450 needs a scale of 2. The last 64 are the rotated dimensions, and stay.
  Floats x{450, 34, 38, -0.003F, 0.0019F};
  Floats expected{448, 32, 40, -0x1p-8F, 0};
  x.resize(64);
  expected.resize(64);
  x.resize(128, 1.2345F);
  expected.resize(128, 1.2345F);
  EXPECT_EQ(rounded(x, HeadRounding::kFp8BeforeRope, 64), expected);

  // Two runs of 16 whose peaks are 7.5 and 1, or one of 32. NVFP4's scales are then 1.25 and 11/64.
  x.assign(128, 0);
  for (const auto& [index, value] : {std::pair{0, 7.5F}, {1, 3.125F}, {2, -0.4F}, {16, 1.0F}, {17, 0.3F}})
    x[index] = value;
  const auto five_of = [&](HeadRounding rounding) {
    const Floats all = rounded(x, rounding, 0);
    return Floats{all[0], all[1], all[2], all[16], all[17]};
  };
  EXPECT_EQ(five_of(HeadRounding::kNvfp4), (Floats{7.5F, 2.5F, -0.625F, 66.0F / 64, 16.5F / 64}));
  EXPECT_EQ(five_of(HeadRounding::kMxfp4), (Floats{8, 3, 0, 1, 0}));
  EXPECT_EQ(five_of(HeadRounding::kMxfp8), (Floats{7.5F, 3, -0.40625F, 1, 0.3125F}));

  // The Hadamard transform is its own inverse, so this input transforms to `wanted`.
  Floats wanted(128);
  expected.assign(128, 0);
  for (const auto& [index, before, after] : {std::tuple{0, 5.1F, 6.0F},
                                             {1, -2.4F, -2.0F},
                                             {2, 0.3F, 0.5F},
                                             {3, 0.2F, 0.0F},
                                             {40, 6.5F, 6.0F},
                                             {41, 0.4F, 0.0F},
                                             {127, 0.17F, 0.1875F}}) {
    wanted[index] = before;
    expected[index] = after;
  }
  x.assign(128, 0);
  for (unsigned cell = 0; cell < 128 * 128; ++cell) {
    x[cell / 128] +=
        wanted[cell % 128] * (std::popcount(cell / 128 & cell % 128) % 2 == 0 ? 1 : -1) / std::sqrt(128.0F);
  }
  const Floats actual = rounded(x, HeadRounding::kHadamardFp4, 0);
  for (int i = 0; i < 128; ++i) EXPECT_NEAR(actual[i], expected[i], 1e-5) << i;
}

TANDEM_ON_EVERY_BACKEND(AttentionOps);

}  // namespace
}  // namespace tandem::test
