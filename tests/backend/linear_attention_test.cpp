#include <array>
#include <cmath>
#include <numeric>

#include "backend/fixture.h"

namespace tandem::test {
namespace {

constexpr int kDim = kDeltaHeadDim;
constexpr int kSequences = 3;
constexpr int kLength = 90;

// Sequences of kLength tokens, each in its own slot.
class LinearAttention : public BackendTest {
 protected:
  using Table = std::array<Floats, kSequences>;  // a row for each position

  Table random_table(int width, float deviation) {
    Table table;
    for (Floats& rows : table) rows = normal(size_t{kLength} * width, deviation);
    return table;
  }

  Step make_step(const std::vector<StepSegment>& segments) {
    std::vector<StepToken> tokens;
    for (const auto& [rows, slot, position] : segments) {
      for (int i = 0; i < rows; ++i) tokens.push_back({0, position + i, slot, i, rows - 1 - i});
    }
    return {.tokens = upload(tokens),
            .count = static_cast<int>(tokens.size()),
            .segments = segments.data(),
            .segment_count = static_cast<int>(segments.size())};
  }

  template <class Values>
  static Values rows_in_step(const std::array<Values, kSequences>& table, const std::vector<StepSegment>& segments) {
    const auto width = std::ssize(table[0]) / kLength;
    Values rows;
    for (const StepSegment& segment : segments) {
      rows.insert(rows.end(), table[segment.slot].begin() + segment.position * width,
                  table[segment.slot].begin() + segment.end() * width);
    }
    return rows;
  }

  Rows upload_step(const Table& table, const std::vector<StepSegment>& segments) {
    return upload_rows(rows_in_step(table, segments), static_cast<int>(table[0].size()) / kLength);
  }

  // Prompts of many lengths, beside single tokens. The last step starts one sequence again, in a slot that is dirty.
  const std::vector<std::vector<StepSegment>> steps{{{1, 0, 0}, {37, 1, 0}, {2, 2, 0}},
                                                    {{1, 2, 2}, {1, 0, 1}, {1, 1, 37}},
                                                    {{16, 1, 38}, {17, 2, 3}, {50, 0, 2}},
                                                    {{5, 1, 0}}};
};

TEST_P(LinearAttention, TheConvolutionCarriesItsInputsFromStepToStep) {
  constexpr int kChannels = 176;
  constexpr int kTaps = 4;
  const Table inputs = random_table(kChannels, 1);
  const Floats weights = normal(size_t{kTaps} * kChannels);
  std::array<std::vector<double>, kSequences> expected;
  for (int sequence = 0; sequence < kSequences; ++sequence) {
    for (int cell = 0; cell < kLength * kChannels; ++cell) {
      double sum = 0;
      for (int back = 0; back < kTaps && back * kChannels <= cell; ++back)
        sum += 1.0 * weights[back * kChannels + cell % kChannels] * inputs[sequence][cell - back * kChannels];
      expected[sequence].push_back(sum / (1 + std::exp(-sum)));
    }
  }

  constexpr size_t kRingFloats = size_t{kTaps - 1} * kChannels;
  const RecentRows ring{.ring = reinterpret_cast<std::byte*>(upload(Floats(kSequences * kRingFloats, NAN))),
                        .slot_bytes = kRingFloats * sizeof(float),
                        .capacity = kTaps - 1,
                        .row_bytes = kChannels * sizeof(float)};
  for (const std::vector<StepSegment>& segments : steps) {
    const Step step = make_step(segments);
    const Rows x = upload_step(inputs, segments);
    const Rows out = poisoned_rows(step.count, kChannels);
    const CausalConv conv{ring.with_fresh(x.data, x.stride), upload(weights), kChannels};
    backend->run([&] {
      backend->causal_conv(step, conv, out);
      backend->remember(step, conv.inputs);
    });
    EXPECT_LT(worst_row_error(download_rows(out), rows_in_step(expected, segments), kChannels), 1e-5);
  }
}

class DeltaRuleTest : public LinearAttention {
 protected:
  static constexpr int kHeads = 3;
  static constexpr int kKeyHeads = 2;
  static constexpr size_t kSlotFloats = size_t{kHeads} * kDeltaStateFloats;
  static constexpr float kScale = 0.3F;

  void SetUp() override {
    LinearAttention::SetUp();
    if (IsSkipped()) return;
    for (int sequence = 0; sequence < kSequences; ++sequence) {
      expected[sequence].resize(values[sequence].size());
      for (int head = 0; head < kHeads; ++head) work_out(sequence, head);
    }
    state = {reinterpret_cast<std::byte*>(upload(Floats(kSequences * kSlotFloats, NAN))), kSlotFloats * sizeof(float)};
  }

  // S <- decay * (I - beta k k') S + beta k v', which is the rule in another form.
  void work_out(int sequence, int head) {
    std::vector<std::array<double, kDim>> by_value(kDim);
    for (size_t position = 0; position < kLength; ++position) {
      const size_t key_start = (position * kKeyHeads + heads[head].key_head) * kDim;
      const float* key = &keys[sequence][key_start];
      const float* logits = &gates[sequence][position * 2 * kHeads];
      const double beta = 1 / (1 + std::exp(-1.0 * logits[heads[head].beta_column]));
      const double decay = std::pow(1 + std::exp(1.0 * logits[heads[head].decay_column] + biases[head]), rates[head]);
      size_t cell = (position * kHeads + head) * kDim;
      for (std::array<double, kDim>& column : by_value) {
        const double along_key = std::inner_product(column.begin(), column.end(), key, 0.0);
        for (int i = 0; i < kDim; ++i)
          column[i] = decay * (column[i] - beta * key[i] * along_key) + beta * key[i] * values[sequence][cell];
        expected[sequence][cell++] =
            kScale * std::inner_product(column.begin(), column.end(), &queries[sequence][key_start], 0.0);
      }
    }
  }

  void expect_right(const std::vector<StepSegment>& segments, std::span<const SnapshotTarget> snapshots = {}) {
    Step step = make_step(segments);
    step.snapshots = snapshots.data();
    step.snapshot_count = static_cast<int>(snapshots.size());
    const DeltaRule rule{upload_step(queries, segments),
                         upload_step(keys, segments),
                         upload_step(values, segments),
                         upload_step(gates, segments),
                         upload(heads),
                         upload(rates),
                         upload(biases),
                         kScale,
                         state};
    const Rows out = poisoned_rows(step.count, kHeads * kDim);
    backend->run([&] { backend->delta_rule(step, rule, out); });
    EXPECT_LT(worst_row_error(download_rows(out), rows_in_step(expected, segments), kHeads * kDim), 2e-5);
  }

  const std::vector<DeltaHead> heads{{1, 4, 0}, {0, 1, 5}, {1, 2, 3}};
  const Floats rates{-0.002F, -0.3F, -60};
  const Floats biases{0.5F, -1, 0};
  const Table queries = random_table(kKeyHeads * kDim, 1);
  const Table keys = random_table(kKeyHeads * kDim, 0.08F);
  const Table values = random_table(kHeads * kDim, 1);
  const Table gates = random_table(2 * kHeads, 2);
  std::array<std::vector<double>, kSequences> expected;
  RecurrentState state;
};

TEST_P(DeltaRuleTest, RaggedStepsFollowTheFormula) {
  for (const std::vector<StepSegment>& segments : steps) expect_right(segments);
}

TEST_P(DeltaRuleTest, ASequenceResumesFromASnapshotInsideAStep) {
  constexpr size_t kBefore = 256;  // other layers' bytes
  state.snapshot_offset = kBefore;
  const Array<SnapshotTarget> targets{backend->allocate_mapped(3 * sizeof(SnapshotTarget))};
  const std::array rows{2, 4 + 15, 4 + 40};
  for (size_t i = 0; i < rows.size(); ++i)
    targets.get()[i] = {rows[i], buffers.emplace_back(backend->allocate_mapped(kBefore + state.slot_bytes)).get()};
  expect_right({{4, 2, 0}, {60, 0, 0}, {20, 1, 0}}, {targets.get(), rows.size()});

  const std::array<StepSegment, 3> resumed{{{9, 2, 3}, {9, 0, 16}, {9, 0, 41}}};
  for (size_t i = 0; i < rows.size(); ++i) {
    backend->run(
        [&] { backend->copy(state.of_slot(resumed[i].slot), targets.get()[i].snapshot + kBefore, state.slot_bytes); });
    expect_right({resumed[i]});
  }
}

TANDEM_ON_EVERY_BACKEND(LinearAttention);
TANDEM_ON_EVERY_BACKEND(DeltaRuleTest);

}  // namespace
}  // namespace tandem::test
