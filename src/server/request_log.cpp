#include "server/request_log.h"

#include <algorithm>
#include <limits>

#include "base/log.h"

namespace tandem::server {

void log_request(std::string_view path, const Generation& generation, double seconds, std::string_view outcome) {
  size_t prompt = 0;
  size_t cached = 0;
  size_t generated = 0;
  size_t prefilled = 0;
  size_t steps = 0;
  size_t decoded = 0;  // a sequence's first token comes from its prefill
  // The sequences of a batch run side by side, so each rate is over the span of all.
  constexpr double kNever = std::numeric_limits<double>::infinity();
  double prefill_start = kNever;
  double prefill_end = -kNever;
  double decode_start = kNever;
  double decode_end = -kNever;
  for (const Sequence& sequence : generation.sequences()) {
    prompt += sequence.prompt.size();
    cached += sequence.cached_tokens;
    generated += sequence.tokens.size();
    if (!sequence.times) continue;
    prefilled += sequence.prompt.size() - sequence.cached_tokens;
    decoded += std::max<size_t>(sequence.tokens.size(), 1) - 1;
    steps += sequence.decode_steps;
    prefill_start = std::min(prefill_start, sequence.times->first_token - sequence.times->prefill_seconds);
    prefill_end = std::max(prefill_end, sequence.times->first_token);
    decode_start = std::min(decode_start, sequence.times->first_token);
    decode_end = std::max(decode_end, sequence.times->last_token);
  }
  std::string notes;
  if (prefill_end > prefill_start)
    notes += fmt::format("; prefill {:.0f} tokens/s", prefilled / (prefill_end - prefill_start));
  if (decoded > 0 && decode_end > decode_start)
    notes += fmt::format("; decode {:.1f} tokens/s", decoded / (decode_end - decode_start));
  if (steps > 0 && decoded > steps) notes += fmt::format("; {:.2f} tokens a step with drafts", 1.0 * decoded / steps);
  if (!outcome.empty()) notes += fmt::format("; {}", outcome);
  log::info("{}: {} prompt tokens, {} of them cached, and {} new ones in {:.2f} s{}", path, prompt, cached, generated,
            seconds, notes);
}

}  // namespace tandem::server
