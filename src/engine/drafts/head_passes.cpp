#include "engine/drafts/head_passes.h"

#include <algorithm>

namespace tandem {
namespace {

// While an MTP layer drafts nothing, it catches up with so many tokens at once. A step's rows must fit beside them.
constexpr int kLagToCatchUp = DraftHead::kParkedRows - kMostTentativeRows - 1;

int lag_of(const Sequence& sequence) { return sequence.computed - sequence.draft_record.head_position; }

bool is_stream(const SteppedRows& own) { return own.rows - own.drafts == 1 && own.sequence->tokens_left() == 1; }

}  // namespace

int HeadPasses::depth_for(const Sequence& sequence, int others) const {
  const int rows = std::min(kSampledRows, instance_.info().step_tokens);
  if (drafts_in_blocks()) {
    const bool fits = (others + 1) * (traits_.block + 1) <= rows &&
                      sequence.computed + traits_.block <= instance_.info().context_length;
    return fits ? traits_.block : 0;
  }
  if (lag_of(sequence) > kMostTentativeRows || (others + 1) * kMostTentativeRows > instance_.info().step_tokens)
    return 0;
  // A second guess is made at the position of the sequence's last token, which may have no page yet.
  return sequence.computed % kPageTokens == 0 ? 1 : kMostTentativeRows;
}

void HeadPasses::add_mtp_rows(Batch& batch, const SteppedRows& own) {
  Sequence& sequence = *own.sequence;
  const int first = std::exchange(sequence.draft_record.head_position, sequence.computed);
  std::vector<int32_t>& tokens = tokens_.emplace_back();
  for (int position = first; position < sequence.computed; ++position) {
    // A prompt that is only scored has no token after its last. Any will do to fill that row.
    tokens.push_back(sequence.tokens()[std::min(position + 1, sequence.length() - 1)]);
    batch.source_rows.push_back(batch.kind == PassKind::kMtpFromParked ? head_.parked_row(sequence.slot, position)
                                                                       : own.first_row + position - own.position);
  }
  batch.segments.push_back({tokens, first, sequence.slot, sequence.lease.pages()});
  if (traits_.is_in_snapshots) batch.segments.back().snapshots = sequence.snapshots;
}

std::span<const Sample> HeadPasses::start(std::span<const SteppedRows> stepped, std::span<Sequence* const> chains) {
  tokens_.clear();
  rows_.clear();
  seconds_ = 0;
  if (drafts_in_blocks()) {
    if (chains.empty()) return {};
    Batch block{.kind = PassKind::kBlock};
    for (Sequence* sequence : chains) {
      rows_[sequence] = static_cast<int>(block.segments.size()) * traits_.block;
      tokens_.emplace_back(traits_.block, traits_.noise_token).front() = sequence->tokens().back();
      // Replayed routing goes by token ids, and so needs the true tokens in place of noise.
      for (int row = 1; sequence->replay() != nullptr && row < traits_.block; ++row)
        tokens_.back()[row] = sequence->sampling(row - 1).given_token;
      block.segments.push_back({tokens_.back(), sequence->computed, sequence->slot, sequence->lease.pages()});
    }
    instance_.run(block);
    const double block_seconds = instance_.latest_step_seconds();
    const std::span<const Sample> samples = go_on(chains);
    seconds_ += block_seconds;
    return samples;
  }

  // Prompts come first, while the model's states of this step are still there.
  Batch prompts{.kind = PassKind::kMtpFromLatestPass};
  for (const SteppedRows& own : stepped) {
    if (!is_stream(own)) add_mtp_rows(prompts, own);
  }
  if (!prompts.segments.empty()) instance_.run(prompts);

  // A whole page goes to the prefix cache, and must be complete by then.
  Batch streams{.kind = PassKind::kMtpFromParked};
  for (const SteppedRows& own : stepped) {
    const int lag = lag_of(*own.sequence);
    if (lag == 0 || std::ranges::count(chains, own.sequence) > 0) continue;
    const bool may_lag = lag < kLagToCatchUp && instance_.info().step_tokens >= DraftHead::kParkedRows;
    if (may_lag && own.sequence->computed % kPageTokens != 0) continue;
    if (std::ssize(streams.source_rows) + lag > instance_.info().step_tokens)
      instance_.run(std::exchange(streams, {.kind = streams.kind}));
    add_mtp_rows(streams, own);
  }
  if (!streams.segments.empty()) instance_.run(std::exchange(streams, {.kind = streams.kind}));

  std::vector<int> rows;
  for (const SteppedRows& own : stepped) {
    if (std::ranges::count(chains, own.sequence) == 0) continue;
    add_mtp_rows(streams, own);
    rows.push_back(static_cast<int>(streams.source_rows.size()) - 1);
  }
  return chains.empty() ? std::span<const Sample>() : draw(streams, chains, rows);
}

std::span<const Sample> HeadPasses::go_on(std::span<Sequence* const> chains) {
  Batch batch{.kind = drafts_in_blocks() ? PassKind::kMarkov : PassKind::kMtpFromLatestPass};
  std::vector<int> rows;
  for (const Sequence* sequence : chains) {
    const int depth = static_cast<int>(sequence->drafts.size());
    const std::span<const int32_t> before = depth > 0 ? std::span(sequence->drafts) : sequence->tokens();
    rows.push_back(static_cast<int>(batch.segments.size()));
    batch.segments.push_back({before.last(1), sequence->computed + depth - 1, sequence->slot, sequence->lease.pages()});
    batch.source_rows.push_back(rows_.at(sequence) + (drafts_in_blocks() ? depth : 0));
  }
  return draw(batch, chains, rows);
}

// With the model's own settings and seed, the head tends to draw what the model will.
std::span<const Sample> HeadPasses::draw(Batch& batch, std::span<Sequence* const> chains, std::span<const int> rows) {
  for (size_t index = 0; index < chains.size(); ++index) {
    Sequence& sequence = *chains[index];
    batch.draws.push_back({rows[index], sequence.sampling(static_cast<int>(sequence.drafts.size()))});
    batch.draws.back().spec.top_count = 0;
    if (!drafts_in_blocks()) rows_[&sequence] = rows[index];
  }
  const std::span<const Sample> samples = instance_.run(batch);
  seconds_ = instance_.latest_step_seconds();
  return samples;
}

}  // namespace tandem
