#pragma once

// Regular sets of strings, which stand for a schema's strings, keys and numerals.

#include <climits>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace tandem::schema {

inline constexpr int kUnlimited = INT_MAX;
inline constexpr char32_t kLastCode = 0x10FFFF;

// Why a keyword cannot be enforced, as the end of a sentence that starts with its name.
class Unenforceable : public std::runtime_error {
 public:
  explicit Unenforceable(const std::string& reason = "is too complex to enforce") : std::runtime_error(reason) {}
};

std::u32string code_points(std::string_view text);

// A deterministic automaton over code points. It starts in state 0, and every state leads to an accepting one, so the
// empty set has no states. Whatever makes one throws Unenforceable if it grows too large.
struct Automaton {
  struct Edge {
    char32_t first;
    char32_t last;
    int next;
  };
  struct State {
    bool accepts = false;
    std::vector<Edge> edges;  // in order
  };

  std::vector<State> states;

  // Negative if there is no such edge.
  [[nodiscard]] int next(int state, char32_t code) const;
  [[nodiscard]] bool accepts(std::string_view text) const;
  [[nodiscard]] size_t edge_count() const;
};

using Language = std::shared_ptr<const Automaton>;

const Language& all_strings();
const Language& no_strings();
Language words(const std::vector<std::string>& texts);
Language both(const Language& a, const Language& b);
Language either(const Language& a, const Language& b);
Language without(const Language& a, const Language& b);

// Drops the states that lead to no accepting one.
Language trim(const Automaton& automaton);

// Builds an automaton whose states are keys. `expand(key, add)` calls `add(first, last, next_key)` for each edge in
// order, and returns whether the state accepts.
template <class Key, class Expand>
Language explore(const Key& start, Expand expand) {
  constexpr size_t kMaxStates = 50'000;
  constexpr size_t kMaxEdges = 500'000;
  std::map<Key, int> numbers{{start, 0}};
  std::vector<const Key*> keys{&numbers.begin()->first};
  Automaton automaton;
  for (size_t edge_count = 0; automaton.states.size() < keys.size();) {
    std::vector<Automaton::Edge> edges;
    const Key& key = *keys[automaton.states.size()];
    const bool accepts = expand(key, [&](char32_t first, char32_t last, const Key& next) {
      const auto [entry, is_new] = numbers.try_emplace(next, static_cast<int>(keys.size()));
      if (is_new) keys.push_back(&entry->first);
      if (!edges.empty() && edges.back().last + 1 == first && edges.back().next == entry->second) {
        edges.back().last = last;
      } else {
        edges.push_back({first, last, entry->second});
      }
    });
    edge_count += edges.size();
    if (keys.size() > kMaxStates || edge_count > kMaxEdges) throw Unenforceable();
    automaton.states.push_back({accepts, std::move(edges)});
  }
  return trim(automaton);
}

// The strings of a language whose number of code points is within bounds.
struct Strings {
  Language language = all_strings();
  int min = 0;
  int max = kUnlimited;

  [[nodiscard]] bool contains(std::string_view text) const;
  // Nothing if there are more than `most`.
  [[nodiscard]] std::optional<std::vector<std::string>> list(size_t most) const;

  bool operator==(const Strings&) const = default;
};

// Tells whether the start of a string can still be completed within the bounds on its length.
class Lengths {
 public:
  explicit Lengths(const Strings& strings);

  // In `state` after `count` code points.
  [[nodiscard]] bool can_finish(int state, int count) const {
    const int shortest = shortest_[(count < min_ ? min_ - count : 0) * states_ + state];
    return shortest != kUnlimited && shortest <= max_ - count;
  }
  [[nodiscard]] bool is_empty() const { return states_ == 0 || !can_finish(0, 0); }
  [[nodiscard]] int min() const { return min_; }
  [[nodiscard]] size_t size() const { return shortest_.size(); }

 private:
  size_t states_;
  int min_;
  int max_;
  std::vector<int> shortest_;  // [n][state]: the shortest way to acceptance that has at least n code points
};

}  // namespace tandem::schema
