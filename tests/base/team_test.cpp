#include "base/team.h"

#include <gtest/gtest.h>

#include <barrier>
#include <latch>

#include "base/error.h"
#include "base/joint_stop.h"
#include "base/topology.h"

namespace tandem {
namespace {

std::vector<int> on_one_processor(int ranks) { return std::vector(ranks, usable_machine().processors[0].id); }

TEST(Team, RanksRunAtOnce) {
  Team team(on_one_processor(4), [] {});
  std::barrier meeting(4);
  std::vector<int> jobs(4);
  for (int job = 0; job < 100; ++job) {
    team.run([&](int rank) {
      meeting.arrive_and_wait();
      ++jobs[rank];
    });
  }
  EXPECT_EQ(jobs, std::vector(4, 100));
}

TEST(Team, AFailureReleasesTheOthersAndIsTheOneReported) {
  std::latch released(1);
  Team team(on_one_processor(3), [&] { released.count_down(); });
  try {
    team.run([&](int rank) {
      if (rank == 2) fail("out of memory");
      released.wait();
      fail("another rank has failed");
    });
    ADD_FAILURE();
  } catch (const Error& error) {
    EXPECT_STREQ(error.what(), "rank 2: out of memory");
  }
}

TEST(JointStop, ALaggardGoesOnToWhereTheLeaderStops) {
  bool unwanted = false;
  JointStop stop([&] { return unwanted; }, 2);
  for (int point = 0; point < 3; ++point) EXPECT_FALSE(stop.stops(0));
  unwanted = true;
  for (int point = 0; point < 3; ++point) EXPECT_FALSE(stop.stops(1));
  for (const int rank : {1, 0, 0, 1}) EXPECT_TRUE(stop.stops(rank));
}

}  // namespace
}  // namespace tandem
