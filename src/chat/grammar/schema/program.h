#pragma once

// A grammar as a graph of operations on bytes. Unlike a context-free one, it counts, and remembers which keys an object
// has, so keys may come in any order and a bound costs no states.

#include <bitset>
#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "chat/grammar/schema/spelling.h"

namespace tandem::schema {

// The index of an operation.
using OpId = int;

// Symbols are the bytes, and this one for the end of the output.
inline constexpr int kEndSymbol = 256;
using Symbols = std::bitset<kEndSymbol + 1>;

struct TextRule {
  Spelling spelling;
  Lengths lengths;
  bool is_bounded = false;     // in length
  bool is_key = false;         // one of an object's other keys, which it must not have yet
  bool notes_newline = false;  // for Op::kNotAfterNewline
};

// Which keys an object may take next.
struct KeyRules {
  struct Key {
    int place;   // among the required ones, or negative
    int height;  // of its value
  };

  std::vector<Key> keys;
  int required = 0;
  int min = 0;
  int max = kUnlimited;
  int other_height = kUnlimited;  // the least of the other keys' values
  bool in_order = false;          // of the required ones
};

struct Op {
  enum Kind : uint8_t {
    // These read bytes.
    kWords,  // one of `words`
    kText,   // a string of `text`
    kSpace,  // up to `number` bytes of white space
    kEnd,
    // These only lead on.
    kFork,    // to any of `branches`
    kCall,    // to `branches[0]`, `number` levels deeper, with no keys and a count of 0
    kReturn,  // to the call's `next`
    kCount,   // adds one to the count
    kCommit,  // after a word: every other way to read the output is dropped
    // These lead on if their condition holds.
    kCountBelow,
    kCountAtLeast,
    kRoomFor,  // `number` more levels of nesting
    kKeysComplete,
    kTakesKey,
    kTakesOtherKey,
    kNotAfterNewline,
  };
  struct Word {
    std::string text;
    OpId next;
    int key = -1;  // which of `keys` it is, if any
  };

  Kind kind;
  OpId next = -1;
  int number = 0;
  std::vector<OpId> branches;
  std::vector<Word> words;  // in order, and none empty
  const TextRule* text = nullptr;
  const KeyRules* keys = nullptr;
  Symbols first;  // no other symbol can come first
};

// It is built from its end: each method takes the operation that follows, and returns the new one.
class Program {
 public:
  explicit Program(int max_depth) : max_depth_(max_depth) {}
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  // Throws BadRequest if there are too many.
  OpId add(Op op);
  OpId literal(std::string_view text, OpId next);
  OpId one_of(std::vector<Op::Word> words, const KeyRules* keys = nullptr);
  OpId text(TextRule rule, OpId next);
  OpId text(const Strings& strings, const Guard* guard, OpId next);
  OpId space(OpId next);
  OpId fork(std::vector<OpId> branches = {});
  void add_branch(OpId fork, OpId branch) { ops_[fork].branches.push_back(branch); }
  OpId call(OpId callee, int levels, OpId next);
  const KeyRules* keep(KeyRules rules) { return &key_rules_.emplace_back(std::move(rules)); }
  // Call it once, last. No loop may be free of bytes.
  void finish(OpId start);

  [[nodiscard]] const Op& operator[](OpId op) const { return ops_[op]; }
  [[nodiscard]] OpId start() const { return start_; }
  [[nodiscard]] int max_depth() const { return max_depth_; }
  [[nodiscard]] size_t bytes() const { return bytes_; }

 private:
  const Symbols& find_first(OpId id, std::vector<bool>& known);

  std::vector<Op> ops_;
  std::deque<TextRule> text_rules_;
  std::deque<KeyRules> key_rules_;
  OpId start_ = 0;
  int max_depth_;
  size_t bytes_ = 0;
};

TextRule text_rule(const Strings& strings, bool is_json, const Guard* guard);

inline bool is_json_space(int symbol) { return symbol == ' ' || symbol == '\n' || symbol == '\t' || symbol == '\r'; }

}  // namespace tandem::schema
