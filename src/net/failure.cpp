#include "net/failure.h"

namespace tandem {
namespace {

std::string describe_overflow(const Overflow& overflow) {
  const auto [prompt, asked, context] = overflow;
  const std::string however = asked == 0
                                  ? fmt::format("your messages resulted in {} tokens", prompt)
                                  : fmt::format("you requested {} tokens ({} in the messages, {} in the completion)",
                                                prompt + asked, prompt, asked);
  return fmt::format("This model's maximum context length is {} tokens. However, {}. {}", context, however,
                     kOverflowRemedy);
}

}  // namespace

ContextOverflow::ContextOverflow(const Overflow& overflow)
    : BadRequest(describe_overflow(overflow)), overflow_(overflow) {}

Failure unavailable(std::string message) {
  return {.status = 503, .message = std::move(message), .headers = {"Retry-After: 5"}};
}

}  // namespace tandem
