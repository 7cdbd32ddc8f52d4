#include "chat/parsers/detokenizer.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "tokenizer/utf8.h"

namespace tandem {

Detokenizer::Stop::Stop(std::string stop) : text(std::move(stop)), border(text.size() + 1) {
  for (size_t i = 1; i < text.size(); ++i) {
    advance(text[i]);
    border[i + 1] = matched;
  }
  matched = 0;
}

void Detokenizer::Stop::advance(char byte) {
  while (matched > 0 && text[matched] != byte) matched = border[matched];
  if (text[matched] == byte) ++matched;
}

Detokenizer::Detokenizer(Tokenizer tokenizer, OutputOptions options)
    : tokenizer_(std::move(tokenizer)),
      skip_special_tokens_(options.skip_special_tokens),
      kept_tokens_(std::move(options.kept_tokens)),
      no_stop_trim_(options.no_stop_trim),
      reasoning_start_(options.reasoning_start),
      trims_newlines_(options.reasoning && options.reasoning->trims_newlines),
      phase_(options.reasoning && !options.stop.empty() ? Phase::kOpening : Phase::kAnswer) {
  if (options.stop.size() > kMaxStopStrings) {
    fail<BadRequest>("there are {} stop strings, and the limit is {}", options.stop.size(), kMaxStopStrings);
  }
  for (std::string& stop : options.stop) {
    if (stop.empty() || stop.size() > kMaxStopStringBytes || !utf8::is_valid(stop)) {
      fail<BadRequest>("a stop string must be 1 to {} bytes of UTF-8", kMaxStopStringBytes);
    }
    stops_.emplace_back(std::move(stop));
  }
}

std::string Detokenizer::push(int32_t token) {
  const bool skipped =
      skip_special_tokens_ && tokenizer_.is_special(token) && std::ranges::count(kept_tokens_, token) == 0;
  if (matched_stop_ || skipped) return {};
  partial_character_ += tokenizer_.bytes(token);
  return settle(utf8::take_text(partial_character_, /*more_may_follow=*/true), /*last=*/false);
}

std::string Detokenizer::finish() {
  if (matched_stop_) return {};
  const std::string text = settle(utf8::take_text(partial_character_, /*more_may_follow=*/false), /*last=*/true);
  return text + std::exchange(held_, {});
}

std::string Detokenizer::settle(const std::string& text, bool last) {
  unread_ += text;
  const std::string reasoning = take_reasoning(last);
  return phase_ == Phase::kAnswer ? reasoning + match_stops(std::exchange(unread_, {})) : reasoning;
}

std::string Detokenizer::take_reasoning(bool last) {
  size_t end = 0;
  if (phase_ == Phase::kOpening) {
    const auto opening = read_opening(unread_, reasoning_start_);
    if (!opening && !last) return {};
    const auto [reasons, tag_bytes] = opening.value_or(OutputOpening{reasoning_start_ == ReasoningStart::kInside, 0});
    phase_ = reasons ? Phase::kReasoning : Phase::kMargin;
    end = tag_bytes;
  }
  while (phase_ == Phase::kReasoning && end < unread_.size()) {
    reasoning_close_.advance(unread_[end++]);
    if (reasoning_close_.matched == kReasoningClose.size()) phase_ = Phase::kMargin;
  }
  if (phase_ == Phase::kMargin) {
    if (trims_newlines_) end = std::min(unread_.size(), unread_.find_first_not_of('\n', end));
    if (end < unread_.size()) phase_ = Phase::kAnswer;
  }
  std::string reasoning = unread_.substr(0, end);
  unread_.erase(0, end);
  return reasoning;
}

std::string Detokenizer::match_stops(const std::string& text) {
  for (const char byte : text) {
    held_ += byte;
    const Stop* found = nullptr;
    for (Stop& stop : stops_) {
      stop.advance(byte);
      if (stop.matched == stop.text.size() && (found == nullptr || stop.matched > found->matched)) found = &stop;
    }
    if (found != nullptr) {
      matched_stop_ = found->text;
      if (!no_stop_trim_) held_.resize(held_.size() - found->matched);
      return std::exchange(held_, {});
    }
  }
  // A match starts where a character does, so this cut never falls inside one.
  size_t undecided = 0;
  if (!no_stop_trim_) {
    for (const Stop& stop : stops_) undecided = std::max(undecided, stop.matched);
  }
  std::string settled = held_.substr(0, held_.size() - undecided);
  held_.erase(0, settled.size());
  return settled;
}

}  // namespace tandem
