#include "chat/grammar/schema/pattern.h"

#include <utf8proc.h>

#include <algorithm>
#include <cctype>
#include <set>
#include <utility>

namespace tandem::schema {
namespace {

// Inclusive ranges.
using CodeSet = std::vector<std::pair<char32_t, char32_t>>;

// Its result is in order, and has no surrogates.
CodeSet complement(CodeSet set) {
  set.insert(set.end(), {{0xD800, 0xDFFF}, {kLastCode + 1, kLastCode + 1}});
  std::ranges::sort(set);
  CodeSet rest;
  char32_t next = 0;
  for (const auto& [first, last] : set) {
    if (first > next) rest.emplace_back(next, first - 1);
    next = std::max<char32_t>(next, last + 1);
  }
  return rest;
}

// Unassigned codes count too, as a validator may know a later Unicode.
CodeSet in_categories(std::initializer_list<std::pair<int, int>> categories) {
  CodeSet set;
  for (char32_t code = 0; code <= kLastCode; ++code) {
    const int category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
    const auto holds = [&](const auto& range) { return category >= range.first && category <= range.second; };
    if (category != UTF8PROC_CATEGORY_CN && std::ranges::none_of(categories, holds)) continue;
    if (set.empty() || set.back().second + 1 != code) set.emplace_back(code, code);
    set.back().second = code;
  }
  return set;
}

CodeSet digit_codes(Reading reading) {
  if (reading != Reading::kWide) return {{'0', '9'}};
  static const CodeSet wide = in_categories({{UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_ND}});
  return wide;
}

CodeSet word_codes(Reading reading) {
  CodeSet set{{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
  if (reading != Reading::kWide) return set;
  static const CodeSet wide =
      in_categories({{UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_LO}, {UTF8PROC_CATEGORY_ND, UTF8PROC_CATEGORY_NO}});
  set.insert(set.end(), wide.begin(), wide.end());
  return set;
}

CodeSet space_codes(Reading reading) {
  CodeSet set{{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680}, {0x2000, 0x200A},
              {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}};
  if (reading != Reading::kNarrow) set.emplace_back(0xFEFF, 0xFEFF);
  if (reading == Reading::kWide) set.insert(set.end(), {{0x1C, 0x1F}, {0x85, 0x85}});
  return set;
}

Reading opposite(Reading reading) {
  if (reading == Reading::kStandard) return reading;
  return reading == Reading::kNarrow ? Reading::kWide : Reading::kNarrow;
}

struct PatternNode {
  enum Kind : uint8_t { kCodes, kSequence, kChoice, kRepeat, kStart, kEnd, kAhead, kNotAhead };

  Kind kind;
  std::vector<PatternNode> children;
  CodeSet codes;  // in order
  int min = 0;
  int max = kUnlimited;
};

PatternNode one_of_codes(CodeSet codes) {
  return {.kind = PatternNode::kCodes, .codes = complement(complement(std::move(codes)))};
}

class PatternParser {
 public:
  explicit PatternParser(std::string_view pattern) : text_(code_points(pattern)), rest_(text_) {}

  PatternNode parse(Reading reading) {
    PatternNode node = read_choice(reading, 0);
    if (!rest_.empty()) refuse_syntax();
    return node;
  }

 private:
  static constexpr int kMaxDepth = 64;
  static constexpr size_t kMaxRanges = 200'000;

  [[noreturn]] static void refuse_syntax() { throw Unenforceable("is not a regular expression that Tandem can read"); }

  bool skip(std::u32string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  char32_t take() {
    if (rest_.empty()) refuse_syntax();
    return std::exchange(rest_, rest_.substr(1)).front();
  }

  CodeSet counted(CodeSet set) {
    ranges_ += set.size();
    if (ranges_ > kMaxRanges) throw Unenforceable();
    return set;
  }

  PatternNode read_choice(Reading reading, int depth) {
    if (depth > kMaxDepth) throw Unenforceable();
    PatternNode choice{PatternNode::kChoice};
    do {
      PatternNode& sequence = choice.children.emplace_back(PatternNode{PatternNode::kSequence});
      while (!rest_.empty() && rest_[0] != '|' && rest_[0] != ')')
        sequence.children.push_back(read_repetition(read_atom(reading, depth)));
    } while (skip(U"|"));
    return std::move(choice.children.size() == 1 ? choice.children[0] : choice);
  }

  // Negative if there are no digits.
  int read_count() {
    int count = -1;
    while (!rest_.empty() && rest_[0] >= '0' && rest_[0] <= '9')
      count = std::min(std::max(count, 0) * 10 + static_cast<int>(take() - '0'), 100'000'000);
    return count;
  }

  PatternNode read_repetition(PatternNode atom) {
    PatternNode repeat{PatternNode::kRepeat};
    if (const std::u32string_view before = rest_; skip(U"{")) {
      if (rest_.starts_with(',')) refuse_syntax();  // a repetition in Python, and text in ECMAScript
      repeat.min = repeat.max = read_count();
      if (skip(U",")) repeat.max = rest_.starts_with('}') ? kUnlimited : read_count();
      if (repeat.min < 0 || !skip(U"}")) {
        rest_ = before;
        return atom;
      }
      if (repeat.max < repeat.min) refuse_syntax();
    } else if (skip(U"+")) {
      repeat.min = 1;
    } else if (skip(U"?")) {
      repeat.max = 1;
    } else if (!skip(U"*")) {
      return atom;
    }
    skip(U"?");
    repeat.children.push_back(std::move(atom));
    return repeat;
  }

  PatternNode read_atom(Reading reading, int depth) {
    switch (const char32_t code = take()) {
      case '^':
        return {PatternNode::kStart};
      case '$':
        if (reading != Reading::kWide) return {PatternNode::kEnd};
        return {PatternNode::kSequence,
                {{.kind = PatternNode::kRepeat, .children = {one_of_codes({{'\n', '\n'}})}, .max = 1},
                 {PatternNode::kEnd}}};
      case '.':
        if (reading == Reading::kWide) return one_of_codes(complement({{'\n', '\n'}}));
        return one_of_codes(complement({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}));
      case '(':
        return read_group(reading, depth);
      case '[':
        return one_of_codes(skip(U"^") ? complement(read_class(opposite(reading))) : read_class(reading));
      case '\\':
        return one_of_codes(counted(read_escape(reading)));
      case '*':
      case '+':
      case '?':
        refuse_syntax();
      default:
        return one_of_codes({{code, code}});
    }
  }

  PatternNode read_group(Reading reading, int depth) {
    PatternNode group{PatternNode::kSequence};
    if (skip(U"?=")) {
      group.kind = PatternNode::kAhead;
    } else if (skip(U"?!")) {
      group.kind = PatternNode::kNotAhead;
      reading = opposite(reading);
    } else if (rest_.starts_with(U"?<=") || rest_.starts_with(U"?<!")) {
      throw Unenforceable("has a lookbehind, which cannot be enforced");
    } else if (skip(U"?<") || skip(U"?P<")) {
      while (take() != '>') continue;
    } else {
      skip(U"?:");
    }
    group.children.push_back(read_choice(reading, depth + 1));
    if (!skip(U")")) refuse_syntax();
    return group;
  }

  CodeSet read_class(Reading reading) {
    if (rest_.starts_with(']')) refuse_syntax();  // a member in Python, and the end in ECMAScript
    const auto read_member = [&] {
      const char32_t code = take();
      return code == '\\' ? counted(read_escape(reading)) : CodeSet{{code, code}};
    };
    const auto is_single = [](const CodeSet& set) { return set.size() == 1 && set[0].first == set[0].second; };
    CodeSet set;
    while (!skip(U"]")) {
      CodeSet member = read_member();
      if (is_single(member) && !rest_.starts_with(U"-]") && skip(U"-")) {
        const CodeSet last = read_member();
        if (!is_single(last) || last[0].first < member[0].first) refuse_syntax();
        member[0].second = last[0].first;
      }
      set.insert(set.end(), member.begin(), member.end());
    }
    return set;
  }

  char32_t read_hex(int digits) {
    constexpr std::u32string_view kDigits = U"0123456789abcdef0123456789ABCDEF";
    char32_t code = 0;
    for (; digits > 0; --digits) {
      const size_t digit = kDigits.find(take());
      if (digit == std::u32string_view::npos) refuse_syntax();
      code = code * 16 + digit % 16;
    }
    return code;
  }

  CodeSet read_escape(Reading reading) {
    constexpr std::u32string_view kControls = U"tnvfr";  // from code 9 on
    char32_t code = take();
    for (const auto& [letter, codes] : {std::pair{U'd', &digit_codes}, {U'w', &word_codes}, {U's', &space_codes}}) {
      if (code == letter) return codes(reading);
      if (code == letter - ('a' - 'A')) return complement(codes(opposite(reading)));
    }
    if (const size_t control = kControls.find(code); control != std::u32string_view::npos) {
      code = '\t' + control;
    } else if (code == 'x' || code == 'u') {
      code = read_hex(code == 'x' ? 2 : 4);
    } else if (code == '0' && read_count() < 0) {
      code = 0;
    } else if (code < 0x80 && std::isalnum(static_cast<int>(code)) != 0) {
      throw Unenforceable(std::string("has the escape \\") + static_cast<char>(code) + ", which cannot be enforced");
    }
    return {{code, code}};
  }

  std::u32string text_;
  std::u32string_view rest_;
  size_t ranges_ = 0;
};

// Thompson's construction, and then the subset construction.
class PatternSearch {
 public:
  PatternSearch(const PatternNode& pattern, bool anchored) {
    states_.push_back({.node = &anything_, .next = {kMatched}});
    start_ = add(pattern, kMatched);
    if (!anchored) {
      start_ = add_state({.next = {start_}});
      const int skipping = add_state({.node = &anything_, .next = {start_}});
      states_[start_].next.push_back(skipping);
    }
  }

  Language language() {
    using Key = std::pair<bool, std::vector<int>>;  // whether nothing has been read, and the states
    return explore(Key{true, closure({start_}, true, false)}, [&](const Key& key, const auto& add_edge) {
      std::set<char32_t> cuts;
      for (const int state : key.second) {
        spend(states_[state].node->codes.size());
        for (const auto& [first, last] : states_[state].node->codes) cuts.insert({first, last + 1});
      }
      std::map<std::vector<int>, Key> closures;
      for (auto cut = cuts.begin(); cut != cuts.end() && std::next(cut) != cuts.end(); ++cut) {
        const std::vector<int> targets = move(key.second, *cut);
        if (targets.empty()) continue;
        if (!closures.contains(targets)) closures[targets] = {false, closure(targets, false, false)};
        add_edge(*cut, *std::next(cut) - 1, closures[targets]);
      }
      return closure(key.second, key.first, true) == std::vector{kMatched};
    });
  }

 private:
  static constexpr int kMatched = 0;
  static constexpr size_t kMaxSteps = 3'000'000;

  struct State {
    const PatternNode* node = nullptr;  // codes or an anchor to pass, if any
    std::vector<int> next;
  };

  void spend(size_t steps) {
    steps_ += steps;
    if (steps_ > kMaxSteps) throw Unenforceable();
  }

  int add_state(State state) {
    states_.push_back(std::move(state));
    return static_cast<int>(states_.size()) - 1;
  }

  // Returns the state from which `node` leads to `next`.
  int add(const PatternNode& node, int next) {
    spend(30);
    switch (node.kind) {
      case PatternNode::kSequence:
        for (size_t i = node.children.size(); i-- > 0;) next = add(node.children[i], next);
        return next;
      case PatternNode::kChoice: {
        State fork;
        for (const PatternNode& child : node.children) fork.next.push_back(add(child, next));
        return add_state(std::move(fork));
      }
      case PatternNode::kRepeat:
        return add_repetition(node, next);
      case PatternNode::kAhead:
      case PatternNode::kNotAhead:
        throw Unenforceable("has a lookahead, which can be enforced only right after a leading ^");
      default:
        return add_state({&node, {next}});
    }
  }

  int add_repetition(const PatternNode& node, int next) {
    int start = next;
    if (node.max == kUnlimited) {
      start = add_state({.next = {next}});
      const int again = add(node.children[0], start);
      states_[start].next.push_back(again);
    } else {
      for (int i = node.min; i < node.max; ++i) start = add_state({.next = {add(node.children[0], start), next}});
    }
    for (int i = 0; i < node.min; ++i) start = add(node.children[0], start);
    return start;
  }

  std::vector<int> move(const std::vector<int>& states, char32_t code) {
    spend(states.size());
    std::vector<int> targets;
    for (const int state : states) {
      const CodeSet& codes = states_[state].node->codes;
      const auto range = std::ranges::lower_bound(codes, code, {}, &CodeSet::value_type::second);
      if (range != codes.end() && range->first <= code) targets.push_back(states_[state].next[0]);
    }
    return targets;
  }

  // The states that wait for a code or for the end. After a match, no other one matters.
  std::vector<int> closure(std::vector<int> pending, bool at_start, bool at_end) {
    visits_.resize(states_.size());
    ++visit_;
    std::vector<int> waiting;
    while (!pending.empty()) {
      spend(1);
      const int number = pending.back();
      pending.pop_back();
      if (number == kMatched) return {kMatched};
      if (std::exchange(visits_[number], visit_) == visit_) continue;
      const auto& [node, next] = states_[number];
      if (node == nullptr || (node->kind == PatternNode::kStart && at_start) ||
          (node->kind == PatternNode::kEnd && at_end)) {
        pending.insert(pending.end(), next.begin(), next.end());
      } else if (node->kind != PatternNode::kStart) {
        waiting.push_back(number);
      }
    }
    std::ranges::sort(waiting);
    return waiting;
  }

  const PatternNode anything_ = one_of_codes({{0, kLastCode}});
  std::vector<State> states_;
  int start_ = 0;
  std::vector<int> visits_;
  int visit_ = 0;
  size_t steps_ = 0;
};

bool starts_anchored(const PatternNode& node) {
  return node.kind == PatternNode::kSequence && !node.children.empty() && node.children[0].kind == PatternNode::kStart;
}

Language search_language(PatternNode node) {
  constexpr int kMaxLookaheads = 8;
  Language language = all_strings();
  const bool anchored = starts_anchored(node);
  for (int i = 0; anchored && node.children.size() > 1 && node.children[1].kind >= PatternNode::kAhead; ++i) {
    if (i == kMaxLookaheads) throw Unenforceable();
    const Language ahead = PatternSearch(node.children[1].children[0], true).language();
    language = node.children[1].kind == PatternNode::kAhead ? both(language, ahead) : without(language, ahead);
    node.children.erase(node.children.begin() + 1);
  }
  return both(language, PatternSearch(node, anchored).language());
}

}  // namespace

Language pattern_language(std::string_view pattern, Reading reading) {
  return search_language(PatternParser(pattern).parse(reading));
}

Strings pattern_strings(std::string_view pattern, Reading reading) {
  PatternNode node = PatternParser(pattern).parse(reading);
  Strings strings;
  if (starts_anchored(node) && node.children.size() == 3 && node.children[2].kind == PatternNode::kEnd) {
    if (PatternNode& body = node.children[1];
        body.kind == PatternNode::kRepeat && body.children[0].kind == PatternNode::kCodes) {
      strings.min = std::exchange(body.min, 0);
      strings.max = std::exchange(body.max, kUnlimited);
    }
  }
  strings.language = search_language(std::move(node));
  return strings;
}

}  // namespace tandem::schema
