#pragma once

#include <map>
#include <vector>

#include "engine/drafts/lookup.h"

namespace tandem {

// Guesses that are expected to be right equally often.
struct GuessKind {
  enum Source : uint8_t { kLookup, kHead };
  static constexpr int kAnyConfidence = -1;

  Source source;
  int level;  // a lookup's match, as a power of two, or the place of a head's draft in its round
  int confidence = kAnyConfidence;

  auto operator<=>(const GuessKind&) const = default;
};

// How often guesses of each kind have lately been right.
class Odds {
 public:
  // About that many guesses count.
  explicit Odds(double memory) : fading_(1 - 1 / memory) {}

  void count(GuessKind kind, bool right) {
    Tally& tally = tallies_[kind];
    tally = {tally.right * fading_ + (right ? 1 : 0), tally.all * fading_ + 1};
  }
  [[nodiscard]] double of(GuessKind kind, double prior) const {
    constexpr double kPriorWeight = 3;
    const auto found = tallies_.find(kind);
    const Tally tally = found != tallies_.end() ? found->second : Tally{};
    return (tally.right + kPriorWeight * prior) / (tally.all + kPriorWeight);
  }

 private:
  struct Tally {
    double right = 0;
    double all = 0;
  };

  double fading_;
  std::map<GuessKind, Tally> tallies_;
};

// What the Drafter remembers of one sequence.
struct DraftRecord {
  struct Guess {
    int position;
    int32_t token;
    GuessKind kind;
  };

  Lookup lookup;
  int head_position = 0;  // the first that an MTP layer has not seen
  Odds odds{24};
  std::vector<Guess> head_guesses;  // of the latest round, checked or not; the tokens that follow judge them
};

}  // namespace tandem
