#include "engine/drafts/drafter.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

namespace tandem {
namespace {

// A head that does not pay still guesses this often, unchecked, so that a change for the better is noticed.
constexpr int kRoundsBetweenTrials = 61;

GuessKind lookup_kind(int match_length) {
  return {GuessKind::kLookup, static_cast<int>(std::bit_width<unsigned>(std::min(match_length, Lookup::kLongMatch)))};
}

GuessKind head_kind(int depth) {
  constexpr int kDeepestLevel = 4;
  return {GuessKind::kHead, std::min(depth, kDeepestLevel)};
}

double first_chance(GuessKind kind) {
  constexpr std::array kByMatch{0.0, 0.0, 0.25, 0.5, 0.7, 0.85, 0.93};
  return kind.source == GuessKind::kLookup ? kByMatch.at(kind.level) : 0.7;
}

}  // namespace

Drafter::Drafter(Instance& instance, const EngineOptions& options)
    : instance_(instance), most_drafts_(options.most_drafts()), always_(options.drafts.always) {
  if (const DraftHead* head = instance.model().draft_head()) head_.emplace(instance, *head);
}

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
  if (only_streams) {
    costs_.record_step(static_cast<int>(stepped.size()), drafts, instance_.latest_step_seconds());
  } else {
    costs_.record_other_step();
  }
}

// A factor on the costs. Now and then a round pretends that drafts are dearer or cheaper, as only unlike rounds tell
// what they cost.
double Drafter::pretence(int streams) const {
  const int period = costs_.knows_row(streams) ? 32 : 6;
  if (rounds_ % period != 0) return 1;
  const double round_cost = costs_.row(streams) * streams + (head_ ? costs_.head_pass(streams) : 0);
  return rounds_ / period % 2 == 0 ? std::min(0.7, 0.4 / round_cost) : std::max(1.5, 0.3 / round_cost);
}

bool Drafter::head_pays(const Sequence& sequence, int room, RoundBudget budget, double pass_cost) const {
  const double without = budget.speed();
  double chance = 1;
  for (int depth = 0; depth < room; ++depth) {
    const double drafting = depth == 0 || !head_->drafts_in_blocks() ? pass_cost : 0;
    chance *= chance_of(sequence, head_kind(depth));
    if (depth > 0 && !budget.is_worth(chance, drafting)) break;
    budget.add_time(drafting);
    budget.add_draft(chance);
  }
  constexpr double kLeastGain = 0.04;  // of a token in the time of a step
  return budget.speed() > without + kLeastGain;
}

void Drafter::follow(std::span<const SteppedRows> stepped, bool only_streams) {
  count(stepped, only_streams);
  if (most_drafts_ == 0) return;
  ++rounds_;
  const int streams = static_cast<int>(stepped.size());
  const double factor = always_ ? 0 : pretence(streams);
  const double pass_cost = factor * costs_.head_pass(streams);
  RoundBudget budget(streams, factor * costs_.row(streams));
  std::vector<Chain> chains;
  for (const SteppedRows& own : stepped) {
    Sequence& sequence = *own.sequence;
    if (sequence.is_over() || sequence.length() == sequence.prompt_tokens() || sequence.tokens_left() != 1) continue;
    judge_guesses(sequence);
    const int room = std::min({most_drafts_, sequence.room_for_drafts(), kSampledRows / streams - 1});
    if (room <= 0) continue;
    const int depth =
        head_ && only_streams ? std::min(room, head_->depth_for(sequence, static_cast<int>(chains.size()))) : 0;
    // A replayed trace repeats, which no real text would.
    const int match = sequence.replay() != nullptr ? 0 : sequence.draft_record.lookup.match_length();
    if (match > 0 && (depth == 0 || chance_of(sequence, lookup_kind(match)) > chance_of(sequence, head_kind(0))))
      draft_by_lookup(sequence, room, budget);
    if (depth == 0 || !sequence.drafts.empty()) continue;
    if (always_ || rounds_ % kRoundsBetweenTrials == 0 || head_pays(sequence, depth, budget, pass_cost / streams))
      chains.push_back({&sequence, depth});
  }
  if (head_) run_head(stepped, std::move(chains), budget, pass_cost);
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

void Drafter::run_head(std::span<const SteppedRows> stepped, std::vector<Chain> chains, RoundBudget& budget,
                       double pass_cost) {
  for (bool first = true; first || !chains.empty(); first = false) {
    std::vector<Sequence*> sequences(chains.size());
    std::ranges::transform(chains, sequences.begin(), &Chain::sequence);
    const std::span<const Sample> samples = first ? head_->start(stepped, sequences) : head_->go_on(sequences);
    if (!chains.empty() && (first || !head_->drafts_in_blocks())) {
      costs_.record_head_pass(head_->seconds());
      budget.add_time(pass_cost);
    }
    std::vector<Chain> going_on;
    for (size_t index = 0; index < chains.size(); ++index) {
      const double drafting = head_->drafts_in_blocks() ? 0 : pass_cost / static_cast<double>(chains.size());
      if (extend(chains[index], samples[index], budget, drafting)) going_on.push_back(chains[index]);
    }
    chains = std::move(going_on);
  }
}

// Takes the head's guess, and says whether one more is worth making.
bool Drafter::extend(Chain& chain, const Sample& sample, RoundBudget& budget, double drafting) {
  Sequence& sequence = *chain.sequence;
  if (sample.chosen.token < 0) return false;
  const int depth = static_cast<int>(sequence.drafts.size());
  const int32_t token = sequence.replay() != nullptr ? replayed_draft(sequence) : sample.chosen.token;
  const float probability = std::exp(sample.chosen.logprob);
  GuessKind kind = head_kind(depth);
  kind.confidence = (probability > 0.3F ? 1 : 0) + (probability > 0.6F ? 1 : 0) + (probability > 0.9F ? 1 : 0);
  sequence.draft_record.head_guesses.push_back({sequence.length() + depth, token, kind});
  chain.chance *= chance_of(sequence, kind);
  if (!budget.is_worth(chain.chance)) return false;
  budget.add_draft(chain.chance);
  sequence.drafts.push_back(token);
  return depth + 1 < chain.room && budget.is_worth(chain.chance * chance_of(sequence, head_kind(depth + 1)), drafting);
}

// A wrong draft is the token after the right one, whose experts are as like its neighbours' as a near miss's would be.
int32_t Drafter::replayed_draft(Sequence& sequence) {
  const std::vector<double>& acceptance = sequence.replay()->acceptance;
  const size_t depth = sequence.drafts.size();
  const bool right = depth < acceptance.size() && std::bernoulli_distribution(acceptance[depth])(replay_random_);
  return sequence.sampling(static_cast<int>(depth) + (right ? 0 : 1)).given_token;
}

}  // namespace tandem
