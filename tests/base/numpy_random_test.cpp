#include "base/numpy_random.h"

#include <gtest/gtest.h>

namespace tandem {
namespace {

TEST(NumpyRandom, GivesDeepSeekV41sPublishedMultipliers) {
  const auto multipliers = [](uint32_t layer) {
    std::vector<uint64_t> values = numpy_integers(10007 * layer, INT64_MAX / 99092 / 2, 4);
    for (uint64_t& value : values) value = 2 * value + 1;
    return values;
  };
  EXPECT_EQ(multipliers(1), (std::vector<uint64_t>{76632096046245, 4839876093313, 35959672319349, 73987337458391}));
  EXPECT_EQ(multipliers(14), (std::vector<uint64_t>{67716810739261, 51510806800915, 30921347202721, 82619226485591}));
}

}  // namespace
}  // namespace tandem
