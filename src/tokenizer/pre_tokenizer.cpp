#include "tokenizer/pre_tokenizer.h"

#include <string>

namespace tandem {
namespace {

bool joins(SplitBehavior behavior, bool previous_is_match, bool is_match) {
  switch (behavior) {
    case SplitBehavior::kMergedWithPrevious:
      return is_match && !previous_is_match;
    case SplitBehavior::kMergedWithNext:
      return previous_is_match && !is_match;
    case SplitBehavior::kContiguous:
      return is_match == previous_is_match;
    default:
      return false;
  }
}

template <class Visit>
void split(const Regex& pattern, SplitBehavior behavior, bool invert, std::string_view text, const Visit& visit) {
  size_t piece_begin = 0;
  size_t done = 0;
  bool previous_is_match = false;
  const auto end_piece = [&] {
    const bool removed = behavior == SplitBehavior::kRemoved && previous_is_match;
    if (!removed) visit(text.substr(piece_begin, done - piece_begin));
    piece_begin = done;
  };
  const auto advance_to = [&](size_t end, bool is_match) {
    if (end == done) return;
    if (!joins(behavior, previous_is_match, is_match)) end_piece();
    done = end;
    previous_is_match = is_match;
  };
  while (done < text.size()) {
    const Regex::Match match = pattern.find(text, done).value_or(Regex::Match{text.size(), text.size()});
    advance_to(match.begin, invert);
    advance_to(match.end, !invert);
  }
  end_piece();
}

}  // namespace

void for_each_word(std::span<const SplitStep> steps, std::string_view text,
                   const std::function<void(std::string_view)>& visit) {
  if (text.empty()) return;
  if (steps.empty()) {
    visit(text);
    return;
  }
  const SplitStep& step = steps.front();
  std::string spaced;
  if (step.add_prefix_space && text.front() != ' ') {
    spaced.append(" ").append(text);
    text = spaced;
  }
  const auto next_step = [&](std::string_view piece) { for_each_word(steps.subspan(1), piece, visit); };
  if (step.pattern) {
    split(*step.pattern, step.behavior, step.invert, text, next_step);
  } else {
    next_step(text);
  }
}

}  // namespace tandem
