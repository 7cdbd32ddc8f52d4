#include "text/output_stream.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "text/utf8.h"

namespace tandem {

OutputStream::Stop::Stop(std::string stop) : text(std::move(stop)), border(text.size() + 1) {
  for (size_t i = 1; i < text.size(); ++i) {
    advance(text[i]);
    border[i + 1] = matched;
  }
  matched = 0;
}

void OutputStream::Stop::advance(char byte) {
  while (matched > 0 && text[matched] != byte) matched = border[matched];
  if (text[matched] == byte) ++matched;
}

OutputStream::OutputStream(Tokenizer tokenizer, OutputOptions options)
    : tokenizer_(std::move(tokenizer)),
      skip_special_tokens_(options.skip_special_tokens),
      kept_tokens_(std::move(options.kept_tokens)),
      no_stop_trim_(options.no_stop_trim) {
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

std::string OutputStream::push(int32_t token) {
  const bool skipped =
      skip_special_tokens_ && tokenizer_.is_special(token) && std::ranges::count(kept_tokens_, token) == 0;
  if (matched_stop_ || skipped) return {};
  partial_character_ += tokenizer_.bytes(token);
  return settle(utf8::take_text(partial_character_, /*more_may_follow=*/true));
}

std::string OutputStream::finish() {
  if (matched_stop_) return {};
  const std::string text = settle(utf8::take_text(partial_character_, /*more_may_follow=*/false));
  return text + std::exchange(held_, {});
}

std::string OutputStream::settle(const std::string& text) {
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
