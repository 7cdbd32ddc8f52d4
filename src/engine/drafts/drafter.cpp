#include "engine/drafts/drafter.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

namespace tandem {
namespace {

// A head that does not pay still guesses this often, unchecked, so that a change for the better is noticed.
constexpr int kRoundsBetweenTrials = 48;

GuessKind lookup_kind(int match_length) {
  return {GuessKind::kLookup, static_cast<int>(std::bit_width<unsigned>(std::min(match_length, Lookup::kLongMatch)))};
}

GuessKind head_kind(const Sequence& sequence) {
  constexpr int kDeepestLevel = 4;
  return {GuessKind::kHead, std::min(static_cast<int>(sequence.drafts.size()), kDeepestLevel)};
}

double first_chance(GuessKind kind) {
  constexpr std::array kByMatch{0.0, 0.0, 0.25, 0.5, 0.7, 0.85, 0.93};
  return kind.source == GuessKind::kLookup ? kByMatch.at(kind.level) : 0.7;
}

}  // namespace

Drafter::Drafter(Instance& instance, int most_drafts)
    : instance_(instance), head_(instance.model().draft_head()), most_drafts_(most_drafts) {}

AfterStep Drafter::after(Batch& batch) {
  return {[this, &batch](int draw, std::span<const uint32_t> allowed) -> const Sample& {
            batch.draws[draw].allowed = allowed;
            return instance_.redraw(batch, draw);
          },
          [this, only_streams = batch.has_only_streams()](auto stepped) { follow(stepped, only_streams); }};
}

void Drafter::count(std::span<const SteppedRows> stepped, bool only_streams) {
  std::bitset<kShortStepRows> accepted;
  int drafts = 0;
  for (const SteppedRows& own : stepped) {
    if (own.position < own.sequence->prompt_tokens() || own.rows - own.drafts > 1) continue;
    totals_.rounds += 1;
    totals_.checked += own.drafts;
    totals_.accepted += own.kept - 1;
    drafts += own.drafts;
    for (int row = 1; row < own.kept; ++row) accepted.set(own.first_row + row);
  }
  for (Rank& rank : instance_.ranks()) rank.dispatch().confirm(accepted);
  only_streams ? costs_.record_step(static_cast<int>(stepped.size()), drafts, instance_.latest_step_seconds())
               : costs_.record_other_step();
}

// Now and then a round pretends that rows are dearer or cheaper, as only unlike rounds tell what they cost.
double Drafter::row_cost(int streams) const {
  const int period = costs_.knows_row(streams) ? 64 : 8;
  const double cost = costs_.row(streams);
  if (rounds_ % period != 0) return cost;
  return rounds_ / period % 2 == 0 ? std::min(cost / 2, 0.4 / streams) : 2 * cost + 0.2 / streams;
}

void Drafter::follow(std::span<const SteppedRows> stepped, bool only_streams) {
  count(stepped, only_streams);
  if (most_drafts_ == 0) return;
  ++rounds_;
  const int streams = static_cast<int>(stepped.size());
  RoundBudget budget(streams, row_cost(streams));
  std::vector<Chain> chains;
  for (const SteppedRows& own : stepped) {
    Sequence& sequence = *own.sequence;
    if (sequence.is_over() || sequence.length() == sequence.prompt_tokens() || sequence.tokens_left() != 1) continue;
    judge_guesses(sequence);
    const int room = std::min({most_drafts_, sequence.room_for_drafts(), kSampledRows / streams - 1});
    if (room <= 0) continue;
    const bool has_head = head_ != nullptr && only_streams;
    const double by_head = has_head ? chance_of(sequence, head_kind(sequence)) : 0;
    const int match = sequence.draft_record.lookup.match_length();
    if (match > 0 && chance_of(sequence, lookup_kind(match)) > by_head) draft_by_lookup(sequence, room, budget);
    if (!has_head || !sequence.drafts.empty()) continue;
    if (!budget.is_worth(by_head, costs_.head_pass(streams) / streams) && rounds_ % kRoundsBetweenTrials != 0) continue;
    // A second draft is made at the position of the sequence's last token, which may have no page yet.
    chains.push_back({&sequence, sequence.computed % kPageTokens == 0 ? 1 : room});
  }
  if (head_ != nullptr) run_head(stepped, std::move(chains), budget);
}

// Every new token judges what a lookup would have said of it, and the head's guess if those before that were right.
void Drafter::judge_guesses(Sequence& sequence) {
  DraftRecord& record = sequence.draft_record;
  const std::span<const int32_t> tokens = sequence.tokens();
  const auto count = [&](GuessKind kind, bool right) {
    record.odds.count(kind, right);
    odds_.count(kind, right);
  };
  if (record.lookup.seen() == 0) record.lookup.extend(tokens.first(sequence.prompt_tokens()));
  for (int position = record.lookup.seen(); position < sequence.length(); ++position) {
    if (const int match = record.lookup.match_length(); match > 0)
      count(lookup_kind(match), record.lookup.guess(tokens, 0) == tokens[position]);
    record.lookup.extend(tokens.first(position + 1));
  }
  for (const auto& [position, token, kind] : std::exchange(record.head_guesses, {})) {
    if (position >= sequence.length()) break;
    count(kind, token == tokens[position]);
    count({kind.source, kind.level}, token == tokens[position]);
    if (token != tokens[position]) break;
  }
}

double Drafter::chance_of(const Sequence& sequence, GuessKind kind) const {
  const Odds& own = sequence.draft_record.odds;
  const GuessKind any{kind.source, kind.level};
  const double usual = own.of(any, odds_.of(any, first_chance(kind)));
  return kind == any ? usual : own.of(kind, odds_.of(kind, usual));
}

void Drafter::draft_by_lookup(Sequence& sequence, int room, RoundBudget& budget) const {
  const Lookup& lookup = sequence.draft_record.lookup;
  double chance = 1;
  for (int ahead = 0; ahead < room; ++ahead) {
    chance *= chance_of(sequence, lookup_kind(lookup.match_length() + ahead));
    if (!budget.is_worth(chance)) return;
    budget.add_draft(chance);
    sequence.drafts.push_back(lookup.guess(sequence.tokens(), ahead));
  }
}

// The first pass takes the head over all rows that were kept, and each later one adds a draft to the chains that go on.
void Drafter::run_head(std::span<const SteppedRows> stepped, std::vector<Chain> chains, RoundBudget& budget) {
  Batch batch;
  std::deque<std::vector<int32_t>> following;
  auto chain = chains.begin();
  for (const SteppedRows& own : stepped) {
    Sequence& sequence = *own.sequence;
    std::vector<int32_t>& tokens = following.emplace_back();
    for (int row = 0; row < own.kept; ++row) {
      // A prompt that is only scored has no token after its last. Any will do to fill that row.
      tokens.push_back(sequence.tokens()[std::min(own.position + row + 1, sequence.length() - 1)]);
      batch.source_rows.push_back(own.first_row + row);
    }
    batch.segments.push_back({tokens, own.position, sequence.slot, sequence.lease.pages()});
    if (head_->is_in_snapshots()) batch.segments.back().snapshots = sequence.snapshots;
    if (chain != chains.end() && chain->sequence == &sequence)
      (chain++)->row = static_cast<int>(batch.source_rows.size()) - 1;
  }

  const double pass_cost = costs_.head_pass(static_cast<int>(stepped.size()));
  while (!batch.segments.empty()) {
    // With the model's own settings and seed, the head tends to draw what the model will.
    for (const Chain& each : chains) {
      batch.draws.push_back({each.row, each.sequence->sampling(static_cast<int>(each.sequence->drafts.size()))});
      batch.draws.back().spec.top_count = 0;
    }
    const std::span<const Sample> samples = instance_.run(batch);
    if (chains.empty()) return;
    costs_.record_head_pass(instance_.latest_step_seconds());
    budget.add_time(pass_cost);
    batch = {};
    std::vector<Chain> going_on;
    for (size_t index = 0; index < chains.size(); ++index) {
      Chain& each = chains[index];
      if (!extend(each, samples[index], budget, pass_cost / static_cast<double>(chains.size()))) continue;
      const Sequence& sequence = *each.sequence;
      const int position = sequence.computed + static_cast<int>(sequence.drafts.size()) - 1;
      batch.segments.push_back({std::span(sequence.drafts).last(1), position, sequence.slot, sequence.lease.pages()});
      batch.source_rows.push_back(std::exchange(each.row, static_cast<int>(going_on.size())));
      going_on.push_back(each);
    }
    chains = std::move(going_on);
  }
}

// Takes the head's guess, and says whether one more is worth making.
bool Drafter::extend(Chain& chain, const Sample& sample, RoundBudget& budget, double drafting) {
  Sequence& sequence = *chain.sequence;
  if (sample.chosen.token < 0) return false;
  const int32_t token = sequence.replay() != nullptr ? replayed_draft(sequence) : sample.chosen.token;
  const float probability = std::exp(sample.chosen.logprob);
  GuessKind kind = head_kind(sequence);
  kind.confidence = (probability > 0.3F ? 1 : 0) + (probability > 0.6F ? 1 : 0) + (probability > 0.9F ? 1 : 0);
  sequence.draft_record.head_guesses.push_back({sequence.length() + static_cast<int>(sequence.drafts.size()), token, kind});
  chain.chance *= chance_of(sequence, kind);
  if (!budget.is_worth(chain.chance)) return false;
  budget.add_draft(chain.chance);
  sequence.drafts.push_back(token);
  return std::ssize(sequence.drafts) < chain.room &&
         budget.is_worth(chain.chance * chance_of(sequence, head_kind(sequence)), drafting);
}

// A wrong draft is the token after the right one, whose experts are as like its neighbours' as a near miss's would be.
int32_t Drafter::replayed_draft(Sequence& sequence) {
  const std::vector<double>& acceptance = sequence.replay()->acceptance;
  const size_t depth = sequence.drafts.size();
  const bool right = depth < acceptance.size() && std::bernoulli_distribution(acceptance[depth])(replay_random_);
  return sequence.sampling(static_cast<int>(depth) + (right ? 0 : 1)).given_token;
}

}  // namespace tandem
