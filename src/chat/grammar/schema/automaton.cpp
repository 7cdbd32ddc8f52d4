#include "chat/grammar/schema/automaton.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <utility>

#include "tokenizer/utf8.h"

namespace tandem::schema {
namespace {

// The fewest edges from each state to an accepting one.
std::vector<int> distances_to_acceptance(const Automaton& automaton) {
  const int count = static_cast<int>(automaton.states.size());
  std::vector<std::vector<int>> sources(count);
  std::vector<int> distances(count, kUnlimited);
  std::vector<int> queue;
  for (int state = 0; state < count; ++state) {
    for (const Automaton::Edge& edge : automaton.states[state].edges) sources[edge.next].push_back(state);
    if (!automaton.states[state].accepts) continue;
    distances[state] = 0;
    queue.push_back(state);
  }
  for (size_t i = 0; i < queue.size(); ++i) {
    for (const int source : sources[queue[i]]) {
      if (distances[source] != kUnlimited) continue;
      distances[source] = distances[queue[i]] + 1;
      queue.push_back(source);
    }
  }
  return distances;
}

std::string utf8_of(char32_t code) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  return {bytes.begin(), bytes.begin() + utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), bytes.data())};
}

// One automaton's side of a product. State -1 has rejected.
class EdgeReader {
 public:
  EdgeReader(const Automaton& automaton, int state) : state_(state < 0 ? nullptr : &automaton.states[state]) {}

  [[nodiscard]] bool accepts() const { return state_ != nullptr && state_->accepts; }

  // Where `code` leads. Lowers `last` to the last code that does the same. Codes must not decrease.
  int read(char32_t code, char32_t& last) {
    if (state_ == nullptr) return -1;
    while (edge_ < state_->edges.size() && state_->edges[edge_].last < code) ++edge_;
    if (edge_ == state_->edges.size()) return -1;
    const Automaton::Edge& edge = state_->edges[edge_];
    last = std::min<char32_t>(last, edge.first > code ? edge.first - 1 : edge.last);
    return edge.first > code ? -1 : edge.next;
  }

 private:
  const Automaton::State* state_;
  size_t edge_ = 0;
};

// Neither may be empty.
Language product(const Automaton& a, const Automaton& b, bool (*keeps)(bool in_a, bool in_b)) {
  return explore(std::pair(0, 0), [&](const std::pair<int, int>& states, const auto& add) {
    EdgeReader left(a, states.first);
    EdgeReader right(b, states.second);
    for (char32_t first = 0; first <= kLastCode;) {
      char32_t last = kLastCode;
      const int in_a = left.read(first, last);
      const int in_b = right.read(first, last);
      if ((in_a >= 0 && in_b >= 0) || keeps(in_a >= 0, in_b >= 0)) add(first, last, {in_a, in_b});
      first = last + 1;
    }
    return keeps(left.accepts(), right.accepts());
  });
}

}  // namespace

std::u32string code_points(std::string_view text) {
  std::u32string codes;
  while (!text.empty()) {
    const utf8::Character character = utf8::first(text);
    codes += character.code;
    text.remove_prefix(character.size);
  }
  return codes;
}

int Automaton::next(int state, char32_t code) const {
  const std::vector<Edge>& edges = states[state].edges;
  const auto edge = std::ranges::lower_bound(edges, code, {}, &Edge::last);
  return edge != edges.end() && edge->first <= code ? edge->next : -1;
}

bool Automaton::accepts(std::string_view text) const {
  int state = states.empty() ? -1 : 0;
  for (const char32_t code : code_points(text)) {
    if (state >= 0) state = next(state, code);
  }
  return state >= 0 && states[state].accepts;
}

size_t Automaton::edge_count() const {
  size_t count = 0;
  for (const State& state : states) count += state.edges.size();
  return count;
}

const Language& all_strings() {
  // Surrogates are not characters.
  static const Language all = trim({{{true, {{0, 0xD7FF, 0}, {0xE000, kLastCode, 0}}}}});
  return all;
}

const Language& no_strings() {
  static const Language none = std::make_shared<Automaton>();
  return none;
}

Language words(const std::vector<std::string>& texts) {
  std::vector<std::u32string> sorted;
  sorted.reserve(texts.size());
  for (const std::string& text : texts) sorted.push_back(code_points(text));
  std::ranges::sort(sorted);
  Automaton trie{{{}}};
  for (const std::u32string& word : sorted) {
    int state = 0;
    for (const char32_t code : word) {
      if (trie.next(state, code) < 0) {
        trie.states[state].edges.push_back({code, code, static_cast<int>(trie.states.size())});
        trie.states.emplace_back();
      }
      state = trie.next(state, code);
    }
    trie.states[state].accepts = true;
  }
  return texts.empty() ? no_strings() : std::make_shared<Automaton>(std::move(trie));
}

Language both(const Language& a, const Language& b) {
  if (a == b || a == no_strings() || b == all_strings()) return a;
  if (b == no_strings() || a == all_strings()) return b;
  return product(*a, *b, [](bool in_a, bool in_b) { return in_a && in_b; });
}

Language either(const Language& a, const Language& b) {
  if (a == b || a == all_strings() || b == no_strings()) return a;
  if (b == all_strings() || a == no_strings()) return b;
  return product(*a, *b, [](bool in_a, bool in_b) { return in_a || in_b; });
}

Language without(const Language& a, const Language& b) {
  if (a == no_strings() || b == no_strings()) return a;
  return product(*a, *b, [](bool in_a, bool in_b) { return in_a && !in_b; });
}

Language trim(const Automaton& automaton) {
  const std::vector<int> distances = distances_to_acceptance(automaton);
  if (distances[0] == kUnlimited) return no_strings();
  std::vector<int> numbers;
  numbers.reserve(distances.size());
  int count = 0;
  for (const int distance : distances) numbers.push_back(distance == kUnlimited ? -1 : count++);
  auto trimmed = std::make_shared<Automaton>();
  trimmed->states.resize(count);
  for (size_t state = 0; state < numbers.size(); ++state) {
    if (numbers[state] < 0) continue;
    Automaton::State& kept = trimmed->states[numbers[state]];
    kept.accepts = automaton.states[state].accepts;
    for (const auto& [first, last, next] : automaton.states[state].edges) {
      if (numbers[next] >= 0) kept.edges.push_back({first, last, numbers[next]});
    }
  }
  return trimmed;
}

bool Strings::contains(std::string_view text) const {
  const size_t length = code_points(text).size();
  return std::cmp_greater_equal(length, min) && std::cmp_less_equal(length, max) && language->accepts(text);
}

std::optional<std::vector<std::string>> Strings::list(size_t most) const {
  constexpr int kLongest = 256;
  const Lengths lengths(*this);
  std::vector<std::string> found;
  std::vector<std::pair<int, std::string>> starts;  // each leads to a string of its own
  if (!lengths.is_empty()) starts.emplace_back(0, "");
  for (int length = 0; !starts.empty(); ++length) {
    for (const auto& [state, start] : std::exchange(starts, {})) {
      if (language->states[state].accepts && length >= min) found.push_back(start);
      for (const auto& [first, last, next] : language->states[state].edges) {
        if (!lengths.can_finish(next, length + 1)) continue;
        if (length == kLongest || found.size() + starts.size() + (last - first) >= most) return std::nullopt;
        for (char32_t code = first; code <= last; ++code) starts.emplace_back(next, start + utf8_of(code));
      }
    }
  }
  return found;
}

Lengths::Lengths(const Strings& strings)
    : states_(strings.language->states.size()),
      min_(strings.min),
      max_(strings.max),
      shortest_(distances_to_acceptance(*strings.language)) {
  constexpr size_t kMaxSteps = 4'000'000;
  if (min_ * std::max(strings.language->edge_count(), states_) > kMaxSteps) throw Unenforceable();
  for (size_t row = 0; row < min_ * states_; row += states_) {
    for (const Automaton::State& state : strings.language->states) {
      int shortest = kUnlimited;
      for (const Automaton::Edge& edge : state.edges) shortest = std::min(shortest, shortest_[row + edge.next]);
      shortest_.push_back(shortest == kUnlimited ? shortest : shortest + 1);
    }
  }
}

}  // namespace tandem::schema
