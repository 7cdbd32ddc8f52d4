#include "hub/rate_limit.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <ctime>
#include <sstream>

#include "base/strings.h"

namespace tandem {
namespace {

std::optional<int64_t> whole_seconds(std::string_view text) {
  constexpr double kLongest = 1e9;
  double seconds = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), seconds);
  if (error != std::errc() || end != text.end() || !(seconds >= 0)) return std::nullopt;
  return static_cast<int64_t>(std::ceil(std::min(seconds, kLongest)));
}

// A date counts from the server's own clock where it gives that, as ours may be wrong.
std::optional<int64_t> retry_after(const HttpClientResponse& response) {
  const std::string value = response.header("retry-after");
  if (const auto seconds = whole_seconds(value)) return seconds;
  const std::optional<int64_t> date = parse_http_date(value);
  if (!date) return std::nullopt;
  return std::max<int64_t>(0, *date - parse_http_date(response.header("date")).value_or(std::time(nullptr)));
}

// The header lists quotas like "resolvers";r=0;t=55, with the requests that remain and the seconds until the reset.
std::optional<int64_t> reset_of_spent_quotas(const std::string& header) {
  std::optional<int64_t> longest;
  std::istringstream quotas(header);
  for (std::string quota; std::getline(quotas, quota, ',');) {
    std::optional<int64_t> reset;
    bool spent = true;
    std::istringstream parameters(quota);
    for (std::string parameter; std::getline(parameters, parameter, ';');) {
      parameter = trimmed(parameter);
      if (parameter.starts_with("r=")) spent = parameter == "r=0";
      if (parameter.starts_with("t=")) reset = whole_seconds(std::string_view(parameter).substr(2));
    }
    if (spent) longest = std::max(longest, reset);
  }
  return longest;
}

}  // namespace

std::optional<std::chrono::seconds> asked_wait(const HttpClientResponse& response) {
  const std::optional<int64_t> seconds =
      std::max(retry_after(response), reset_of_spent_quotas(response.header("ratelimit")));
  if (!seconds) return std::nullopt;
  return std::chrono::seconds(*seconds);
}

std::optional<std::chrono::seconds> RateLimitWaits::next(const HttpClientResponse& response) {
  constexpr int kMaxWaits = 10;
  constexpr int kMaxGuesses = 5;
  const std::optional<std::chrono::seconds> asked = asked_wait(response);
  // The hub counts whole seconds, so its 0 can mean nearly one.
  const auto wait = asked ? std::max(*asked, std::chrono::seconds(1)) : std::chrono::seconds(1 << guesses_++);
  if (++waits_ > kMaxWaits || guesses_ > kMaxGuesses || wait > left_) return std::nullopt;
  left_ -= wait;
  return wait;
}

}  // namespace tandem
