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
  for (const auto& [dilation, adds] : {std::pair{1, false}, {3, true}}) {
    std::array<std::vector<double>, kSequences> expected;
    for (int sequence = 0; sequence < kSequences; ++sequence) {
      for (int cell = 0; cell < kLength * kChannels; ++cell) {
        double sum = 0;
        for (int tap = 0, at = cell; tap < kTaps && at >= 0; ++tap, at -= dilation * kChannels)
          sum += 1.0 * weights[tap * kChannels + cell % kChannels] * inputs[sequence][at];
        expected[sequence].push_back(sum / (1 + std::exp(-sum)) + (adds ? inputs[sequence][cell] : 0));
      }
    }

    const int capacity = (kTaps - 1) * dilation;
    const size_t ring_floats = size_t{kChannels} * capacity;
    const RecentRows ring{.ring = reinterpret_cast<std::byte*>(upload(Floats(kSequences * ring_floats, NAN))),
                          .slot_bytes = ring_floats * sizeof(float),
                          .capacity = capacity,
                          .row_bytes = kChannels * sizeof(float)};
    for (const std::vector<StepSegment>& segments : steps) {
      const Step step = make_step(segments);
      const Rows x = upload_step(inputs, segments);
      const Rows out = adds ? upload_step(inputs, segments) : poisoned_rows(step.count, kChannels);
      const CausalConv conv{ring.with_fresh(x.data, x.stride), upload(weights), kChannels, dilation, adds};
      backend->run([&] {
        backend->causal_conv(step, conv, out);
        backend->remember(step, conv.inputs);
      });
      EXPECT_LT(worst_row_error(download_rows(out), rows_in_step(expected, segments), kChannels), 1e-5) << dilation;
    }
  }
}

class DeltaRuleTest : public LinearAttention {
 protected:
  static constexpr int kHeads = 3;
  static constexpr int kKeyHeads = 2;
  static constexpr size_t kSlotFloats = size_t{kHeads} * kDeltaStateFloats;
  static constexpr float kScale = 0.3F;

  // Starts with dirty slots.
  void prepare(bool by_channel) {
    decays_by_channel = by_channel;
    for (int sequence = 0; sequence < kSequences; ++sequence) {
      expected[sequence].resize(values[sequence].size());
      for (int head = 0; head < kHeads; ++head) work_out(sequence, head);
    }
    state = {reinterpret_cast<std::byte*>(upload(Floats(kSequences * kSlotFloats, NAN))), kSlotFloats * sizeof(float)};
  }

  [[nodiscard]] double decay(int sequence, size_t position, int head, int channel) const {
    if (!decays_by_channel) {
      const double logit = gates[sequence][position * 2 * kHeads + heads[head].decay_column];
      return std::pow(1 + std::exp(logit + biases[head]), rates[head]);
    }
    const double logit = channel_gates[sequence][(position * kHeads + head) * kDim + channel];
    return std::exp(-5 / (1 + std::exp(rates[head] * (logit + channel_biases[head * kDim + channel]))));
  }

  // S <- (I - beta k k') decay S + beta k v', which is the rule in another form.
  void work_out(int sequence, int head) {
    std::vector<std::array<double, kDim>> by_value(kDim);
    for (size_t position = 0; position < kLength; ++position) {
      const size_t key_start = (position * kKeyHeads + heads[head].key_head) * kDim;
      const float* key = &keys[sequence][key_start];
      const double beta = 1 / (1 + std::exp(-1.0 * gates[sequence][position * 2 * kHeads + heads[head].beta_column]));
      std::array<double, kDim> decays{};
      for (int i = 0; i < kDim; ++i) decays[i] = decay(sequence, position, head, i);
      size_t cell = (position * kHeads + head) * kDim;
      for (std::array<double, kDim>& column : by_value) {
        std::ranges::transform(column, decays, column.begin(), std::multiplies{});
        const double along_key = std::inner_product(column.begin(), column.end(), key, 0.0);
        for (int i = 0; i < kDim; ++i) column[i] += beta * key[i] * values[sequence][cell] - beta * key[i] * along_key;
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
                         upload(decays_by_channel ? channel_biases : biases),
                         kScale,
                         state,
                         decays_by_channel ? upload_step(channel_gates, segments) : Rows{},
                         -5};
    const Rows out = poisoned_rows(step.count, kHeads * kDim);
    backend->run([&] { backend->delta_rule(step, rule, out); });
    // A GPU multiplies long segments in BF16, and later steps inherit that state.
    EXPECT_LT(worst_row_error(download_rows(out), rows_in_step(expected, segments), kHeads * kDim),
              on_gpu() ? 0.015 : 2e-5)
        << (decays_by_channel ? "by channel" : "by head");
  }

  const std::vector<DeltaHead> heads{{1, 4, 0}, {0, 1, 5}, {1, 2, 3}};
  const Floats rates{-0.002F, -0.3F, -60};
  const Floats biases{0.5F, -1, 0};
  const Table queries = random_table(kKeyHeads * kDim, 1);
  const Table keys = random_table(kKeyHeads * kDim, 0.08F);
  const Table values = random_table(kHeads * kDim, 1);
  const Table gates = random_table(2 * kHeads, 2);
  const Table channel_gates = random_table(kHeads * kDim, 2);
  const Floats channel_biases = normal(size_t{kHeads} * kDim, 10);
  bool decays_by_channel = false;
  std::array<std::vector<double>, kSequences> expected;
  RecurrentState state;
};

TEST_P(DeltaRuleTest, RaggedStepsFollowTheFormula) {
  for (const bool by_channel : {false, true}) {
    prepare(by_channel);
    for (const std::vector<StepSegment>& segments : steps) expect_right(segments);
    expect_right({{kLength, 2, 0}, {64, 0, 0}, {32, 1, 0}});
  }
}

TEST_P(DeltaRuleTest, ASequenceResumesFromASnapshotInsideAStep) {
  prepare(false);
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
