#include "chat/grammar/xgrammar_matcher.h"

#include <algorithm>
#include <functional>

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
}

xgrammar::TokenizerInfo describe_tokens(std::vector<std::string> texts, const std::vector<int32_t>& end_tokens) {
  std::ranges::replace_if(texts, std::not_fn(may_be_in_text), std::string());
  return {texts, xgrammar::VocabType::RAW, static_cast<int>(texts.size()), end_tokens};
}

}  // namespace

XgrammarTokens::XgrammarTokens(const std::vector<std::string>& texts, const std::vector<int32_t>& end_tokens)
    : info_(describe_tokens(texts, end_tokens)) {
  for (const char lead : kNarrowLeads) {
    TokenMask& mask = after_lead_[lead] = TokenMask(xgrammar::GetBitmaskSize(info_.GetVocabSize()));
    for (int32_t token = 0; token < info_.GetVocabSize(); ++token) {
      if (!texts[token].empty() && may_follow(lead, texts[token][0])) mask[token / 32] |= 1U << token % 32;
    }
  }
}

xgrammar::CompiledGrammar XgrammarTokens::compile(const std::string& structural_tag, bool exact) const {
  const auto compile_and_try = [&] {
    warnings_are_errors = exact;
    const xgrammar::CompiledGrammar grammar =
        xgrammar::GrammarCompiler(info_, /*max_threads=*/1).CompileStructuralTag(structural_tag);
    if (!first_warning.empty()) throw BadRequest(first_warning);
    xgrammar::GrammarMatcher matcher(grammar);
    TokenMask mask;
    fill_mask(matcher, info_.GetVocabSize(), mask);
    return grammar.SerializeJSON();
  };
  auto restored = xgrammar::CompiledGrammar::DeserializeJSON(
      run_isolated(compile_and_try, kCompileLimits,
                   "it is too large or too deeply nested to compile in 10 s and 2 GiB"),
      info_);
  ensure(restored.index() == 0, "a compiled grammar can be read back");
  return std::get<0>(std::move(restored));
}

bool XgrammarMatcher::accept(int32_t token) {
  const std::string& bytes = tokens_.info_.GetDecodedVocab()[token];
  last_byte_ = bytes.empty() ? '\0' : bytes.back();
  return matcher_.AcceptToken(token);
}

void XgrammarMatcher::fill(TokenMask& mask) {
  fill_mask(matcher_, tokens_.info_.GetVocabSize(), mask);
  if (const auto narrow = tokens_.after_lead_.find(last_byte_); narrow != tokens_.after_lead_.end())
    std::ranges::transform(mask, narrow->second, mask.begin(), std::bit_and{});
}

}  // namespace tandem
