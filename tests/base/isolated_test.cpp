#include "base/isolated.h"

#include <gtest/gtest.h>

#include <csignal>

#include "base/error.h"

namespace tandem {
namespace {

std::string outcome(const std::function<std::string()>& work) try {
  return run_isolated(work, {.processor_seconds = 1, .memory_bytes = size_t{256} << 20, .result_bytes = 200'000},
                      "too much");
} catch (const BadRequest& error) {
  return std::string("refused: ") + error.what();
}

TEST(Isolated, ReturnsAResultOrWhyThereIsNone) {
  EXPECT_EQ(outcome([] { return std::string(200'000, 'x'); }), std::string(200'000, 'x'));
  EXPECT_EQ(outcome([]() -> std::string { fail("wrong"); }), "refused: wrong");
  EXPECT_EQ(outcome([] { return std::string(200'001, 'x'); }), "refused: too much");
  EXPECT_EQ(outcome([] { return std::to_string(std::raise(SIGSEGV)); }), "refused: too much");
  EXPECT_EQ(outcome([] { return std::string(size_t{1} << 30, 'x').substr(0, 1); }), "refused: too much");
  EXPECT_EQ(outcome([]() -> std::string {
              for (;;) std::ignore = std::clock();
            }),
            "refused: too much");
}

}  // namespace
}  // namespace tandem
