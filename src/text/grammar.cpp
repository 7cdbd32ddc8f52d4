#include "text/grammar.h"

#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <functional>
#include <map>

#include "base/error.h"
#include "base/isolated.h"

namespace {

constexpr int kWarningLevel = 2;
thread_local bool warnings_are_errors = false;
thread_local std::string first_warning;

}  // namespace

// The hooks of XGRAMMAR_LOG_CUSTOMIZE. Its messages quote clients' grammars, so none goes to the log.
// NOLINTBEGIN(readability-identifier-naming)
namespace xgrammar {

[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/, const std::string& message) {
  throw tandem::BadRequest(message);
}

void LogMessageImpl(const std::string& /*file*/, int /*line*/, int level, const std::string& message) {
  if (warnings_are_errors && level >= kWarningLevel && first_warning.empty()) first_warning = message;
}

}  // namespace xgrammar
// NOLINTEND(readability-identifier-naming)

namespace tandem {
namespace {

constexpr WorkLimits kCompileLimits{
    .processor_seconds = 10, .memory_bytes = size_t{2} << 30, .result_bytes = size_t{128} << 20};

// xgrammar counts overlong forms and surrogates as characters, where the client would get several U+FFFD. They start
// with one of these bytes, or with one that text never has.
constexpr std::string_view kNarrowLeads = "\xe0\xed\xf0\xf4";

bool may_follow(uint8_t lead, uint8_t next) {
  if (lead == 0xe0 || lead == 0xed) return (next >= 0xa0) == (lead == 0xe0);
  return (lead != 0xf0 && lead != 0xf4) || (next >= 0x90) == (lead == 0xf0);
}

bool may_be_in_text(std::string_view bytes) {
  return std::ranges::none_of(bytes, [](uint8_t byte) { return byte == 0xc0 || byte == 0xc1 || byte > 0xf4; }) &&
         std::ranges::adjacent_find(bytes, std::not_fn(may_follow)) == bytes.end();
}

void fill_mask(xgrammar::GrammarMatcher& matcher, int tokens, TokenMask& mask) {
  int64_t words = xgrammar::GetBitmaskSize(tokens);
  mask.resize(words);
  DLTensor tensor{mask.data(), {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &words, nullptr, 0};
  matcher.FillNextTokenBitmask(&tensor);
  if (tokens % 32 != 0) mask.back() &= (1U << tokens % 32) - 1;
  if (std::ranges::count(mask, 0U) == words) fail<BadRequest>("no token of this model lets it go on");
}

}  // namespace

struct GrammarTokens {
  xgrammar::TokenizerInfo info;
  std::map<char, TokenMask> after_lead;  // the tokens that may follow one that ends in such a byte
};

struct Grammar::Compiled {
  std::shared_ptr<const GrammarTokens> tokens;
  xgrammar::CompiledGrammar grammar;
  TokenMask first_mask;
};

struct Grammar::Cursor::Matcher {
  std::shared_ptr<const GrammarTokens> tokens;
  xgrammar::GrammarMatcher matcher;
  char last_byte = 0;
};

const TokenMask& Grammar::first_mask() const { return compiled_->first_mask; }

size_t Grammar::bytes() const { return compiled_->grammar.MemorySizeBytes(); }

Grammar::Cursor::Cursor(const Grammar& grammar)
    : matcher_(new Matcher{grammar.compiled_->tokens, xgrammar::GrammarMatcher(grammar.compiled_->grammar)}) {}

Grammar::Cursor::~Cursor() = default;

void Grammar::Cursor::accept(int32_t token) {
  if (!matcher_->matcher.AcceptToken(token)) fail<BadRequest>("it does not allow token {} here", token);
  const std::string& bytes = matcher_->tokens->info.GetDecodedVocab()[token];
  matcher_->last_byte = bytes.empty() ? '\0' : bytes.back();
}

void Grammar::Cursor::fill(TokenMask& mask) {
  const GrammarTokens& tokens = *matcher_->tokens;
  fill_mask(matcher_->matcher, tokens.info.GetVocabSize(), mask);
  if (const auto narrow = tokens.after_lead.find(matcher_->last_byte); narrow != tokens.after_lead.end())
    std::ranges::transform(mask, narrow->second, mask.begin(), std::bit_and{});
}

GrammarVocabulary::GrammarVocabulary(const Tokenizer& tokenizer, int model_tokens, std::span<const int32_t> markers,
                                     const std::vector<int32_t>& end_tokens) {
  std::vector<std::string> texts(model_tokens);
  std::map<char, TokenMask> after_lead;
  for (const char lead : kNarrowLeads) after_lead[lead].resize(xgrammar::GetBitmaskSize(model_tokens));
  for (int32_t token = 0; token < model_tokens; ++token) {
    const std::string_view bytes = tokenizer.bytes(token);
    const bool is_hidden = tokenizer.is_special(token) && std::ranges::count(markers, token) == 0;
    if (bytes.empty() || is_hidden || !may_be_in_text(bytes)) continue;
    texts[token] = bytes;
    for (auto& [lead, mask] : after_lead) mask[token / 32] |= (may_follow(lead, bytes[0]) ? 1U : 0U) << token % 32;
  }
  tokens_ = std::make_shared<GrammarTokens>(
      GrammarTokens{{texts, xgrammar::VocabType::RAW, model_tokens, end_tokens}, std::move(after_lead)});
}

Grammar GrammarVocabulary::compile(const GrammarSource& source) const {
  const auto compile_and_try = [&] {
    warnings_are_errors = source.exact;
    const xgrammar::CompiledGrammar grammar =
        xgrammar::GrammarCompiler(tokens_->info, /*max_threads=*/1).CompileStructuralTag(source.tag);
    if (!first_warning.empty()) throw BadRequest(first_warning);
    xgrammar::GrammarMatcher matcher(grammar);
    TokenMask mask;
    fill_mask(matcher, tokens_->info.GetVocabSize(), mask);
    return grammar.SerializeJSON();
  };
  auto restored = xgrammar::CompiledGrammar::DeserializeJSON(
      run_isolated(compile_and_try, kCompileLimits,
                   "it is too large or too deeply nested to compile in 10 s and 2 GiB"),
      tokens_->info);
  ensure(restored.index() == 0, "a compiled grammar can be read back");
  Grammar grammar;
  grammar.compiled_ = std::make_shared<Grammar::Compiled>(Grammar::Compiled{tokens_, std::get<0>(std::move(restored))});
  Grammar::Cursor(grammar).fill(grammar.compiled_->first_mask);
  return grammar;
}

}  // namespace tandem
