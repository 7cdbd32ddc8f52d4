#pragma once

// Follows a client's regex or EBNF, by xgrammar.

#include <xgrammar/xgrammar.h>

#include <map>
#include <string>
#include <vector>

#include "chat/grammar/grammar.h"

namespace tandem {

// Safe from any thread.
class XgrammarTokens {
 public:
  XgrammarTokens(const std::vector<std::string>& texts, const std::vector<int32_t>& end_tokens);

  // xgrammar cannot be interrupted, so it compiles in a process of its own. Throws BadRequest.
  [[nodiscard]] xgrammar::CompiledGrammar compile(const std::string& structural_tag, bool exact) const;

 private:
  friend class XgrammarMatcher;

  xgrammar::TokenizerInfo info_;
  std::map<char, TokenMask> after_lead_;  // the tokens that may follow one that ends in such a byte
};

class XgrammarMatcher {
 public:
  // The tokens must outlive it.
  XgrammarMatcher(const XgrammarTokens& tokens, const xgrammar::CompiledGrammar& grammar)
      : tokens_(tokens), matcher_(grammar) {}

  // Returns whether the grammar allows it.
  bool accept(int32_t token);
  void fill(TokenMask& mask);

 private:
  const XgrammarTokens& tokens_;
  xgrammar::GrammarMatcher matcher_;
  char last_byte_ = 0;
};

}  // namespace tandem
