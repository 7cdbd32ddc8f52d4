#include "base/workers.h"

#include <gtest/gtest.h>
#include <sched.h>

#include <thread>

#include "base/error.h"

namespace tandem {
namespace {

// hwloc numbers a core's threads one after the other here.
Machine two_nodes_with_threads() { return synthetic_machine("pack:2 [numa] core:2 pu:2"); }

TEST(Workers, ByDefaultEveryCoreOfEveryNodeWorks) {
  EXPECT_EQ(choose_workers(synthetic_machine("pack:2 [numa] core:3 pu:1"), {}, {}),
            (Workers{{0, {0, 1, 2}}, {1, {3, 4, 5}}}));
  EXPECT_EQ(choose_workers(two_nodes_with_threads(), {}, {}), (Workers{{0, {0, 2}}, {1, {4, 6}}}));
  EXPECT_EQ(choose_workers(synthetic_machine("pack:2 group:2 [numa] core:2 pu:1"), {}, {}),
            (Workers{{0, {0, 1}}, {1, {2, 3}}, {2, {4, 5}}, {3, {6, 7}}}));
  EXPECT_EQ(choose_workers(synthetic_machine("pack:2 group:2 [numa] core:2 pu:2"), {}, {}),
            (Workers{{0, {0, 2}}, {1, {4, 6}}, {2, {8, 10}}, {3, {12, 14}}}));
}

TEST(Workers, AThreadCountIsSpreadOverTheNodesWithWholeCoresFirst) {
  EXPECT_EQ(choose_workers(two_nodes_with_threads(), 1, {}), (Workers{{0, {0}}}));
  EXPECT_EQ(choose_workers(two_nodes_with_threads(), 2, {}), (Workers{{0, {0}}, {1, {4}}}));
  EXPECT_EQ(choose_workers(two_nodes_with_threads(), 5, {}), (Workers{{0, {0, 2, 1}}, {1, {4, 6}}}));
  EXPECT_EQ(describe(choose_workers(two_nodes_with_threads(), 60, {})), "4 on node 0, 4 on node 1");
}

TEST(Workers, SpreadOverTheLastCaches) {
  EXPECT_EQ(choose_workers(synthetic_machine("pack:1 [numa] l3:3 core:4 pu:1"), 4, {}), (Workers{{0, {0, 4, 8, 1}}}));
}

// Like a Core Ultra laptop's, but numbered with the slow cores first.
TEST(Workers, FastCoresComeFirstAndLowPowerOnesOnlyIfAskedFor) {
  const Machine machine{{{.id = 0, .speed = 0, .is_aside = true},
                         {.id = 1, .cores_before = 0, .speed = 1},
                         {.id = 2, .cores_before = 1, .speed = 1},
                         {.id = 3, .cores_before = 2, .speed = 2},
                         {.id = 4, .first_of_core = false, .cores_before = 2, .speed = 2}}};
  EXPECT_EQ(choose_workers(machine, {}, {}), (Workers{{0, {3, 1, 2}}}));
  EXPECT_EQ(choose_workers(machine, 1, {}), (Workers{{0, {3}}}));
  EXPECT_EQ(choose_workers(machine, 5, {}), (Workers{{0, {3, 1, 2, 4, 0}}}));
}

TEST(Workers, ACpusetThatFavoursOneNodeStillGetsWholeCores) {
  Machine machine = synthetic_machine("pack:2 [numa] core:3 pu:2");
  machine.processors.resize(8);
  EXPECT_EQ(choose_workers(machine, {}, {}), (Workers{{0, {0, 2, 4}}, {1, {6}}}));
}

TEST(Workers, StayWithinAQuota) {
  Machine machine = two_nodes_with_threads();
  machine.quota = 2;
  for (const auto threads : {std::optional<int>(), std::optional(8)})
    EXPECT_EQ(choose_workers(machine, threads, {}), (Workers{{0, {0}}, {1, {4}}}));
}

TEST(Workers, EachNamedNodeGetsAGroup) {
  EXPECT_EQ(choose_workers(two_nodes_with_threads(), {}, {1}), (Workers{{1, {4, 6}}}));
  EXPECT_EQ(choose_workers(two_nodes_with_threads(), 6, {1, 0}), (Workers{{1, {4, 6, 5}}, {0, {0, 2, 1}}}));
  EXPECT_EQ(choose_workers(two_nodes_with_threads(), {}, {0, 0}), (Workers{{0, {0}}, {0, {2}}}));
  EXPECT_THROW(choose_workers(two_nodes_with_threads(), {}, {2}), Error);
}

TEST(Workers, RanksStayOnFewNodes) {
  const Workers all{{0, {0, 1, 2}}, {1, {3, 4, 5}}};
  using ByRank = std::vector<Workers>;
  EXPECT_EQ(divide_workers(all, 1), ByRank{all});
  EXPECT_EQ(divide_workers(all, 2), (ByRank{{all[0]}, {all[1]}}));
  EXPECT_EQ(divide_workers(all, 3), (ByRank{{{0, {0, 1}}}, {{0, {2}}, {1, {3}}}, {{1, {4, 5}}}}));
  EXPECT_EQ(divide_workers(all, 4), (ByRank{{{0, {0, 1}}}, {{0, {2}}}, {{1, {3, 4}}}, {{1, {5}}}}));
  const Workers first{{0, {7}}};
  const Workers second{{0, {9}}};
  EXPECT_EQ(divide_workers({{0, {7, 9}}}, 4), (ByRank{first, first, second, second}));
}

TEST(Workers, AHelperLeavesTheProcessorOfTheWorkerThatStartedIt) {
  const std::vector<Processor> processors = usable_machine().processors;
  if (processors.size() < 2) GTEST_SKIP() << "needs two processors";
  cpu_set_t allowed;
  CPU_ZERO(&allowed);
  std::thread([&] {
    pin_current_thread(processors[0].id);
    std::thread([&] {
      leave_inherited_processor();
      sched_getaffinity(0, sizeof allowed, &allowed);
    }).join();
  }).join();
  EXPECT_FALSE(CPU_ISSET(processors[0].id, &allowed));
  EXPECT_TRUE(CPU_ISSET(processors[1].id, &allowed));
}

}  // namespace
}  // namespace tandem
