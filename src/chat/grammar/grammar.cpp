#include "chat/grammar/grammar.h"

#include <algorithm>
#include <functional>
#include <mutex>
#include <optional>

#include "base/error.h"
#include "chat/grammar/schema/token_masks.h"
#include "chat/grammar/xgrammar_matcher.h"

namespace tandem {

struct GrammarTokens {
  GrammarTokens(std::vector<std::string> texts, std::vector<int32_t> special, std::vector<int32_t> ends)
      : masks(std::move(texts)), markers(std::move(special)), end_tokens(std::move(ends)) {}

  schema::TokenMasks masks;
  std::vector<int32_t> markers;
  std::vector<int32_t> end_tokens;
  // Made when the first regex or EBNF comes.
  mutable std::once_flag xgrammar_made;
  mutable std::optional<XgrammarTokens> xgrammar;
};

namespace {

// A machine with its last mask. Inside a string, one token after another leaves the machine as it was.
class ProgramMatcher {
 public:
  ProgramMatcher(const GrammarTokens& tokens, const schema::Program& program) : tokens_(tokens), machine_(program) {}

  bool accept(int32_t token) {
    const std::string& text = tokens_.masks.texts()[token];
    if (text.empty()) return std::ranges::count(tokens_.end_tokens, token) > 0 && machine_.can_end();
    machine_.accept(text);
    return !machine_.threads().empty();
  }

  const TokenMask& mask() {
    if (masked_threads_ == machine_.threads()) return mask_;
    mask_.assign((tokens_.masks.texts().size() + 31) / 32, 0);
    tokens_.masks.fill(machine_, mask_);
    if (machine_.can_end()) {
      for (const int32_t token : tokens_.end_tokens) schema::allow(mask_, token);
    }
    masked_threads_ = machine_.threads();
    return mask_;
  }

 private:
  const GrammarTokens& tokens_;
  schema::Machine machine_;
  std::optional<schema::Machine::Threads> masked_threads_;
  TokenMask mask_;
};

}  // namespace

struct Grammar::Compiled {
  std::shared_ptr<const GrammarTokens> tokens;
  std::shared_ptr<const schema::Program> program;
  std::shared_ptr<const schema::Program> fence;
  std::optional<xgrammar::CompiledGrammar> xgrammar;
  std::vector<int32_t> foreign_markers;  // the output's text would lack them
  TokenMask first_mask;
};

// Each is dropped when the output leaves it.
struct Grammar::Cursor::Matcher {
  std::shared_ptr<const Compiled> compiled;
  std::optional<ProgramMatcher> program;
  std::optional<ProgramMatcher> fence;
  std::optional<XgrammarMatcher> xgrammar;
};

const TokenMask& Grammar::first_mask() const { return compiled_->first_mask; }

size_t Grammar::bytes() const {
  return (compiled_->program ? compiled_->program->bytes() : 0) +
         (compiled_->xgrammar ? compiled_->xgrammar->MemorySizeBytes() : 0);
}

Grammar::Cursor::Cursor(const Grammar& grammar) : matcher_(new Matcher{grammar.compiled_}) {
  const Compiled& compiled = *grammar.compiled_;
  if (compiled.program) matcher_->program.emplace(*compiled.tokens, *compiled.program);
  if (compiled.fence) matcher_->fence.emplace(*compiled.tokens, *compiled.fence);
  if (compiled.xgrammar) matcher_->xgrammar.emplace(*compiled.tokens->xgrammar, *compiled.xgrammar);
}

Grammar::Cursor::~Cursor() = default;

void Grammar::Cursor::accept(int32_t token) {
  auto& [compiled, program, fence, xgrammar] = *matcher_;
  if (program && !program->accept(token)) program.reset();
  if (xgrammar && !(xgrammar->accept(token) && (!fence || fence->accept(token)))) xgrammar.reset();
  if (!program && !xgrammar) fail<BadRequest>("it does not allow token {} here", token);
}

void Grammar::Cursor::fill(TokenMask& mask) {
  auto& [compiled, program, fence, xgrammar] = *matcher_;
  if (xgrammar) {
    xgrammar->fill(mask);
    if (fence) std::ranges::transform(mask, fence->mask(), mask.begin(), std::bit_and{});
    if (program) std::ranges::transform(mask, program->mask(), mask.begin(), std::bit_or{});
  } else {
    mask = program->mask();
  }
  for (const int32_t token : compiled->foreign_markers) schema::forbid(mask, token);
  if (std::ranges::all_of(mask, std::logical_not{})) fail<BadRequest>("no token of this model lets it go on");
}

GrammarVocabulary::GrammarVocabulary(const Tokenizer& tokenizer, int model_tokens, std::span<const int32_t> markers,
                                     const std::vector<int32_t>& end_tokens) {
  std::vector<std::string> texts(model_tokens);
  std::vector<int32_t> own_markers;
  for (int32_t token = 0; token < model_tokens; ++token) {
    const bool is_marker = tokenizer.is_special(token) && std::ranges::count(markers, token) > 0;
    if (is_marker) own_markers.push_back(token);
    if ((is_marker || !tokenizer.is_special(token)) && std::ranges::count(end_tokens, token) == 0)
      texts[token] = tokenizer.bytes(token);
  }
  tokens_ = std::make_shared<GrammarTokens>(std::move(texts), std::move(own_markers), end_tokens);
}

Grammar GrammarVocabulary::compile(const GrammarSource& source) const {
  const answer_grammar::Rules& rules = source.tag;
  Grammar grammar;
  grammar.compiled_ = std::make_shared<Grammar::Compiled>(Grammar::Compiled{tokens_, rules.program, rules.fence});
  Grammar::Compiled& compiled = *grammar.compiled_;
  if (!rules.xgrammar_tag.empty()) {
    std::call_once(tokens_->xgrammar_made,
                   [&] { tokens_->xgrammar.emplace(tokens_->masks.texts(), tokens_->end_tokens); });
    compiled.xgrammar = tokens_->xgrammar->compile(rules.xgrammar_tag, source.exact);
  }
  for (const int32_t token : tokens_->markers) {
    if (rules.markers.find(tokens_->masks.texts()[token]) == std::string::npos)
      compiled.foreign_markers.push_back(token);
  }
  Grammar::Cursor(grammar).fill(compiled.first_mask);
  return grammar;
}

}  // namespace tandem
