#include "hub/rate_limit.h"

#include <gtest/gtest.h>

#include <vector>

namespace tandem {
namespace {

using Headers = std::map<std::string, std::string>;

int64_t seconds_asked(const Headers& headers) {
  return asked_wait({.headers = headers}).value_or(std::chrono::seconds(-1)).count();
}

std::vector<int64_t> all_waits(const Headers& headers) {
  RateLimitWaits waits(std::chrono::seconds(900));
  std::vector<int64_t> seconds;
  while (const auto wait = waits.next({.headers = headers})) seconds.push_back(wait->count());
  return seconds;
}

TEST(RateLimit, ReadsTheResetOfSpentQuotas) {
  EXPECT_EQ(seconds_asked({{"ratelimit", R"("resolvers";r=0;t=55)"}}), 55);
  EXPECT_EQ(seconds_asked({{"ratelimit", R"("burst"; t=3; r=0, "day";r=70;t=9000, "api";r=0;t=2)"}}), 3);
  EXPECT_EQ(seconds_asked({{"ratelimit", R"("api";r=5;t=200)"}, {"retry-after", "7"}}), 7);
  EXPECT_EQ(seconds_asked({{"ratelimit", R"("api";r=0;t=20)"}, {"retry-after", "7"}}), 20);
  EXPECT_EQ(seconds_asked({{"ratelimit", R"("api";r=0;t=2)"}, {"retry-after", "7"}}), 7);
}

TEST(RateLimit, ReadsADateByTheServersClock) {
  const std::string now = "Sun, 06 Nov 1994 08:49:00 GMT";
  for (const char* date :
       {"Sun, 06 Nov 1994 08:49:37 GMT", "Sunday, 06-Nov-94 08:49:37 GMT", "Sun Nov  6 08:49:37 1994"})
    EXPECT_EQ(seconds_asked({{"retry-after", date}, {"date", now}}), 37) << date;
  EXPECT_EQ(seconds_asked({{"retry-after", now}}), 0);
}

TEST(RateLimit, IgnoresWhatNamesNoTime) {
  for (const std::string value : {"", "soon", "-5", "nan", "5 s"}) {
    EXPECT_EQ(seconds_asked({{"retry-after", value}}), -1) << value;
    EXPECT_EQ(seconds_asked({{"ratelimit", "\"api\";r=0;t=" + value}}), -1) << value;
  }
}

TEST(RateLimit, WaitingEnds) {
  EXPECT_EQ(all_waits({{"retry-after", "300"}}), std::vector<int64_t>(3, 300));
  EXPECT_EQ(all_waits({{"retry-after", "0"}}), std::vector<int64_t>(10, 1));
  EXPECT_EQ(all_waits({}), (std::vector<int64_t>{1, 2, 4, 8, 16}));
  EXPECT_TRUE(all_waits({{"retry-after", "99999999999999999999999"}}).empty());
}

}  // namespace
}  // namespace tandem
