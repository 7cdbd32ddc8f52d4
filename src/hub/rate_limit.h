#pragma once

#include <chrono>
#include <optional>

#include "net/http_client.h"

namespace tandem {

// How long a 429 tells us to stay away: the longer of Retry-After and the reset of any spent quota in RateLimit.
std::optional<std::chrono::seconds> asked_wait(const HttpClientResponse& response);

// The pauses between the tries of one request that gets 429s.
class RateLimitWaits {
 public:
  explicit RateLimitWaits(std::chrono::seconds patience) : left_(patience) {}

  // Nothing once it is time to give up. A wait is never cut short, as the request would only be refused again.
  std::optional<std::chrono::seconds> next(const HttpClientResponse& response);

 private:
  std::chrono::seconds left_;
  int waits_ = 0;
  int guesses_ = 0;  // waits for which the hub named no time
};

}  // namespace tandem
