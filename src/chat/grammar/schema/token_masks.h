#pragma once

// Which tokens a machine can take next.

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "chat/grammar/schema/machine.h"

namespace tandem::schema {

// A bit for each token of the model, the lowest first.
using TokenMask = std::vector<uint32_t>;

inline void allow(TokenMask& mask, int32_t token) { mask[token / 32] |= 1U << token % 32; }
inline void forbid(TokenMask& mask, int32_t token) { mask[token / 32] &= ~(1U << token % 32); }

// Tokens by their bytes, in depth-first order.
struct TokenTrie {
  struct Node {
    uint32_t end;          // of its subtree
    uint32_t first_token;  // its own tokens end at the next node's first
    uint32_t depth : 24;   // 0 for a first byte
    uint32_t byte : 8;
  };

  // The tokens are in the order of their texts, none of which is empty.
  TokenTrie(std::vector<int32_t> sorted_tokens, const std::vector<std::string>& texts);

  // Calls `visit(node, tokens)` on each node, and skips its subtree if that returns false.
  template <class Visit>
  void walk(const Visit& visit) const {
    for (uint32_t i = 0; i + 1 < nodes.size();) {
      const std::span own(tokens.data() + nodes[i].first_token, tokens.data() + nodes[i + 1].first_token);
      i = visit(nodes[i], own) ? i + 1 : nodes[i].end;
    }
  }

  std::vector<Node> nodes;  // and one more, for the end
  std::vector<int32_t> tokens;
  size_t height = 0;
};

// A model's tokens. Safe from any thread.
//
// A mask comes from walking the trie of all tokens, which is quick where few can follow. Inside a string nearly all
// can, so there the result is kept, and only the tokens that may leave the string are tried again.
class TokenMasks {
 public:
  // A token with no text is never allowed.
  explicit TokenMasks(std::vector<std::string> texts);

  [[nodiscard]] const std::vector<std::string>& texts() const { return texts_; }
  // Adds to the mask.
  void fill(Machine& machine, TokenMask& mask) const;

 private:
  struct Interior;
  // With whether the length is bounded, and the bytes that can follow the string.
  using InteriorKey = std::tuple<Spelling, Place, bool, std::string>;

  [[nodiscard]] std::shared_ptr<const Interior> interior(const TextRule& rule, const Place& place,
                                                         const Symbols& exits) const;
  [[nodiscard]] Interior make_interior(const TextRule& rule, const Place& place, const Symbols& exits) const;

  std::vector<std::string> texts_;
  TokenTrie trie_;
  mutable std::mutex mutex_;
  mutable std::map<InteriorKey, std::shared_ptr<const Interior>> interiors_;
  mutable size_t interior_bytes_ = 0;
};

}  // namespace tandem::schema
