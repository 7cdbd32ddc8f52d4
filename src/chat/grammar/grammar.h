#pragma once

// Which tokens a grammar allows next.

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "chat/grammar/answer_grammar.h"
#include "tokenizer/tokenizer.h"

namespace tandem {

struct GrammarSource {
  answer_grammar::Rules tag;
  bool exact = true;  // refuses a regex or EBNF of which xgrammar would leave something out

  bool operator==(const GrammarSource&) const = default;
};

// A bit for each token of the model, the lowest first.
using TokenMask = std::vector<uint32_t>;

struct GrammarTokens;

// Copies share their tables, and it is safe from any thread.
class Grammar {
 public:
  // One sequence's place in a grammar.
  class Cursor {
   public:
    explicit Cursor(const Grammar& grammar);
    Cursor(const Cursor&) = delete;
    Cursor& operator=(const Cursor&) = delete;
    ~Cursor();

    // Both throw BadRequest if the grammar leaves no way on.
    void accept(int32_t token);
    void fill(TokenMask& mask);

   private:
    struct Matcher;
    std::unique_ptr<Matcher> matcher_;
  };

  [[nodiscard]] const TokenMask& first_mask() const;
  [[nodiscard]] size_t bytes() const;

 private:
  friend class GrammarVocabulary;
  struct Compiled;
  std::shared_ptr<Compiled> compiled_;
};

// A model's tokens, as grammars see them. Safe from any thread.
class GrammarVocabulary {
 public:
  // Of special tokens, only `markers` can be written, and `end_tokens` where the grammar is complete.
  GrammarVocabulary(const Tokenizer& tokenizer, int model_tokens, std::span<const int32_t> markers,
                    const std::vector<int32_t>& end_tokens);

  // A regex or EBNF may take seconds, in a process of its own. Throws BadRequest if it is wrong or too large.
  [[nodiscard]] Grammar compile(const GrammarSource& source) const;

 private:
  std::shared_ptr<const GrammarTokens> tokens_;
};

}  // namespace tandem
