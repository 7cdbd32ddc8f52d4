#include "checkpoint/dummy.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <set>
#include <stdexcept>

namespace tandem {
namespace {

using Fill = TensorSpec::Fill;

constexpr int64_t kCount = 1 << 16;

template <class T>
std::vector<T> read(const TensorSpec& spec, size_t count = kCount, uint64_t offset = 0) {
  const auto checkpoint = make_dummy_checkpoint();
  std::vector<T> values(count);
  checkpoint->read(*checkpoint->find(spec), offset, std::as_writable_bytes(std::span(values)));
  return values;
}

float e4m3_value(uint8_t code) {
  if ((code & 0x7f) == 0x7f) return NAN;
  const int exponent = (code >> 3) & 15;
  const float fraction = static_cast<float>(code & 7) / 8;
  const float size = exponent == 0 ? std::ldexp(fraction, -6) : std::ldexp(1 + fraction, exponent - 7);
  return code < 0x80 ? size : -size;
}

std::vector<float> floats(const std::string& dtype, Fill fill, float magnitude) {
  const TensorSpec spec{"w", dtype, {kCount}, fill, magnitude};
  if (dtype == "F32") return read<float>(spec);
  std::vector<float> values;
  if (dtype == "BF16") {
    for (const uint32_t code : read<uint16_t>(spec)) values.push_back(std::bit_cast<float>(code << 16));
  } else {
    for (const uint8_t code : read<uint8_t>(spec)) values.push_back(e4m3_value(code));
  }
  return values;
}

void expect_centred(const std::string& dtype, float magnitude, double rms_tolerance) {
  double sum = 0;
  double squares = 0;
  for (const double value : floats(dtype, Fill::kCentred, magnitude)) {
    sum += value;
    squares += value * value;
  }
  // Five standard errors: 5 / sqrt(kCount) = 0.02.
  EXPECT_NEAR(sum / kCount / magnitude, 0, 0.02) << dtype << " " << magnitude;
  EXPECT_NEAR(std::sqrt(squares / kCount) / magnitude, 1, rms_tolerance) << dtype << " " << magnitude;
}

TEST(Dummy, CentredValuesHaveTheAskedSize) {
  for (const float magnitude : {1e-4F, 0.02F, 1.0F, 64.0F}) {
    expect_centred("F32", magnitude, 0.03);
    expect_centred("BF16", magnitude, 0.03);
  }
  // Neighbouring E4M3 codes are up to an eighth apart.
  for (const float magnitude : {0.05F, 1.0F, 64.0F, 180.0F}) expect_centred("F8_E4M3", magnitude, 0.14);
  EXPECT_EQ(floats("BF16", Fill::kCentred, 0), std::vector<float>(kCount));
}

TEST(Dummy, PositiveValuesLieWithinAFactorOfTwo) {
  for (const char* dtype : {"F32", "BF16"}) {
    const auto [low, high] = std::ranges::minmax(floats(dtype, Fill::kPositive, 0.3F));
    EXPECT_GT(low, 0.15);
    EXPECT_LT(high, 0.6);
    EXPECT_GT(high / low, 1.5);
  }
}

TEST(Dummy, ScalesAreThePowersOfTwoAroundTheMagnitude) {
  const auto codes = read<uint8_t>({"s", "F8_E8M0", {kCount}, Fill::kPositive, 0.01F});
  EXPECT_EQ(std::set(codes.begin(), codes.end()), (std::set<uint8_t>{127 - 7, 127 - 6}));
}

TEST(Dummy, PackedCodesAreUniform) {
  std::array<int, 256> counts{};
  for (const uint8_t pair : read<uint8_t>({"w", "I8", {kCount}, Fill::kAnyBits})) ++counts[pair];
  for (const int count : counts) EXPECT_NEAR(count, 256, 5 * 16);
}

TEST(Dummy, EachRowHoldsDifferentIds) {
  for (const int limit : {6, 256}) {
    const auto ids = read<int64_t>({"t", "I64", {1000, 6}, Fill::kDistinctIds, static_cast<float>(limit)}, 6000);
    for (auto row = ids.begin(); row != ids.end(); row += 6) ASSERT_EQ(std::set(row, row + 6).size(), 6);
    const std::set all(ids.begin(), ids.end());
    EXPECT_EQ(all.size(), limit);
    EXPECT_EQ(*all.begin(), 0);
    EXPECT_EQ(*all.rbegin(), limit - 1);
  }
}

TEST(Dummy, AnyRangeMatchesTheWhole) {
  for (const TensorSpec& spec : {TensorSpec{"w", "BF16", {48}}, TensorSpec{"w", "I8", {96}, Fill::kAnyBits},
                                 TensorSpec{"w", "I64", {4, 3}, Fill::kDistinctIds, 50}}) {
    const auto whole = read<uint8_t>(spec, 96);
    for (int begin = 0; begin <= 96; ++begin) {
      for (int end = begin; end <= 96; end += 3) {
        ASSERT_EQ(read<uint8_t>(spec, end - begin, begin), std::vector(whole.begin() + begin, whole.begin() + end));
      }
    }
  }
}

TEST(Dummy, TensorsShareNoStretchOfValues) {
  std::set<uint64_t> words;
  for (int expert = 0; expert < 256; ++expert) {
    const TensorSpec spec{"layers.1.ffn.experts." + std::to_string(expert) + ".w1", "I8", {512}, Fill::kAnyBits};
    for (const uint64_t word : read<uint64_t>(spec, 64)) words.insert(word);
  }
  EXPECT_EQ(words.size(), 256 * 64);
}

TEST(Dummy, RefusesWhatItCannotMake) {
  EXPECT_THROW(read<uint8_t>({"w", "F8_E4M3", {kCount}, Fill::kCentred, 1000}), std::logic_error);
  EXPECT_THROW(read<uint8_t>({"w", "I64", {kCount, 6}, Fill::kDistinctIds, 5}), std::logic_error);
  EXPECT_THROW(read<uint8_t>({"w", "I8", {kCount}, Fill::kCentred}), std::logic_error);
  EXPECT_THROW(read<uint8_t>({"w", "F32", {2}}, 8, 1), std::logic_error);
}

}  // namespace
}  // namespace tandem
