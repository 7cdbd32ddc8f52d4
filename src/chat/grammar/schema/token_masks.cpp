#include "chat/grammar/schema/token_masks.h"

#include <algorithm>
#include <functional>
#include <unordered_map>
#include <utility>

namespace tandem::schema {
namespace {

constexpr size_t kMaxInteriorBytes = size_t{128} << 20;

std::vector<int32_t> sorted_by_text(const std::vector<std::string>& texts) {
  std::vector<int32_t> tokens;
  for (size_t token = 0; token < texts.size(); ++token) {
    if (!texts[token].empty()) tokens.push_back(static_cast<int32_t>(token));
  }
  std::ranges::sort(tokens, [&](int32_t a, int32_t b) { return texts[a] < texts[b]; });
  return tokens;
}

// Whether more kinds of characters can follow than in a numeral.
bool is_wide(const Automaton::State& state) {
  size_t codes = 0;
  for (const Automaton::Edge& edge : state.edges) {
    codes += edge.last - edge.first + 1;
    if (codes > 16) return true;
  }
  return false;
}

void try_tokens(const TokenTrie& trie, Machine& machine, Machine::Threads threads, TokenMask& mask) {
  const Machine::Trial trial(machine);
  std::vector<Machine::Threads> levels(trie.height + 1);
  levels[0] = std::move(threads);
  trie.walk([&](const TokenTrie::Node& node, std::span<const int32_t> tokens) {
    machine.step(levels[node.depth], node.byte, levels[node.depth + 1]);
    if (levels[node.depth + 1].empty()) return false;
    for (const int32_t token : tokens) allow(mask, token);
    return true;
  });
}

}  // namespace

TokenTrie::TokenTrie(std::vector<int32_t> sorted_tokens, const std::vector<std::string>& texts)
    : tokens(std::move(sorted_tokens)) {
  std::vector<size_t> path;  // the nodes of the last token
  const auto leave = [&](size_t depth) {
    for (; path.size() > depth; path.pop_back()) nodes[path.back()].end = nodes.size();
  };
  std::string_view last;
  for (uint32_t i = 0; i < tokens.size(); ++i) {
    const std::string_view text = texts[tokens[i]];
    leave(std::ranges::mismatch(text, last).in1 - text.begin());
    while (path.size() < text.size()) {
      const auto depth = static_cast<uint32_t>(path.size());
      path.push_back(nodes.size());
      nodes.push_back({0, i, depth, static_cast<uint8_t>(text[depth])});
    }
    height = std::max(height, text.size());
    last = text;
  }
  leave(0);
  nodes.push_back({.first_token = static_cast<uint32_t>(tokens.size())});
}

// What the tokens do from one place in a string.
struct TokenMasks::Interior {
  // Tokens that add as many characters and lead to the same state, and so pass or fail a bound together.
  struct Group {
    int state;
    int characters;
    std::vector<int32_t> tokens;
  };

  TokenMask inside;  // the tokens that stay in the string, whatever its length
  std::vector<Group> groups;
  TokenTrie doubtful;

  [[nodiscard]] size_t bytes() const {
    size_t sum = inside.size() * sizeof(uint32_t) + doubtful.nodes.size() * (sizeof(TokenTrie::Node) + sizeof(int32_t));
    for (const Group& group : groups) sum += sizeof(Group) + group.tokens.capacity() * sizeof(int32_t);
    return sum;
  }

  void fill(const Lengths& lengths, int count, TokenMask& mask) const {
    const auto fits = [&](const Group& group) { return lengths.can_finish(group.state, count + group.characters); };
    size_t fitting = 0;
    size_t failing = 0;
    for (const Group& group : groups) (fits(group) ? fitting : failing) += group.tokens.size();
    // It goes through the fewer of them.
    TokenMask allowed = failing <= fitting ? inside : TokenMask(inside.size());
    for (const Group& group : groups) {
      if (fits(group) == (failing <= fitting)) continue;
      for (const int32_t token : group.tokens) allowed[token / 32] ^= 1U << token % 32;
    }
    std::ranges::transform(mask, allowed, mask.begin(), std::bit_or{});
  }
};

TokenMasks::TokenMasks(std::vector<std::string> texts)
    : texts_(std::move(texts)), trie_(sorted_by_text(texts_), texts_) {}

void TokenMasks::fill(Machine& machine, TokenMask& mask) const {
  Machine::Threads narrow;
  for (const Machine::Thread& thread : machine.threads()) {
    const Op& op = machine.program()[thread.op];
    if (op.kind != Op::kText || !is_wide(op.text->spelling.language->states[thread.progress.place.state])) {
      narrow.push_back(thread);
      continue;
    }
    const auto known = interior(*op.text, thread.progress.place, machine.program()[op.next].first);
    known->fill(op.text->lengths, thread.progress.count, mask);
    try_tokens(known->doubtful, machine, {thread}, mask);
  }
  if (!narrow.empty()) try_tokens(trie_, machine, std::move(narrow), mask);
}

std::shared_ptr<const TokenMasks::Interior> TokenMasks::interior(const TextRule& rule, const Place& place,
                                                                 const Symbols& exits) const {
  InteriorKey key(rule.spelling, place, rule.is_bounded, exits.to_string());
  {
    const std::scoped_lock lock(mutex_);
    if (const auto known = interiors_.find(key); known != interiors_.end()) return known->second;
  }
  auto made = std::make_shared<const Interior>(make_interior(rule, place, exits));
  // The key keeps the automaton alive.
  const size_t bytes = made->bytes() + rule.spelling.language->edge_count() * sizeof(Automaton::Edge);
  const std::scoped_lock lock(mutex_);
  interior_bytes_ += bytes;
  if (interior_bytes_ > kMaxInteriorBytes) {
    interiors_.clear();
    interior_bytes_ = bytes;
  }
  interiors_.emplace(std::move(key), made);
  return made;
}

TokenMasks::Interior TokenMasks::make_interior(const TextRule& rule, const Place& place, const Symbols& exits) const {
  struct Level {
    Place place;
    int characters = 0;
    bool is_inside = true;
    bool may_have_left = false;
  };
  std::vector<Level> levels(trie_.height + 1);
  levels[0].place = place;
  TokenMask inside((texts_.size() + 31) / 32);
  std::unordered_map<int64_t, Interior::Group> groups;
  std::vector<int32_t> doubtful;
  trie_.walk([&](const TokenTrie::Node& node, std::span<const int32_t> tokens) {
    Level& level = levels[node.depth + 1] = levels[node.depth];
    if (level.is_inside) {
      if (exits[node.byte] && level.place.mode == Place::kBetween &&
          rule.spelling.language->states[level.place.state].accepts)
        level.may_have_left = true;
      level.is_inside = rule.spelling.read(level.place, node.byte, [](int /*state*/) { return true; });
      if (level.place.mode == Place::kBetween) ++level.characters;
    }
    // Whether part of a character fits a bound depends on what it may become.
    const bool is_certain = level.is_inside && (!rule.is_bounded || level.place.mode == Place::kBetween);
    for (const int32_t token : tokens) {
      if (level.may_have_left || (level.is_inside && !is_certain)) doubtful.push_back(token);
      if (!is_certain) continue;
      allow(inside, token);
      if (!rule.is_bounded) continue;
      Interior::Group& group = groups[int64_t{level.place.state} << 32 | level.characters];
      group.state = level.place.state;
      group.characters = level.characters;
      group.tokens.push_back(token);
    }
    return level.is_inside || level.may_have_left;
  });
  Interior interior{std::move(inside), {}, {std::move(doubtful), texts_}};
  for (auto& [key, group] : groups) interior.groups.push_back(std::move(group));
  return interior;
}

}  // namespace tandem::schema
