// Byte positions that kt-kernel's own packing routines give, in a part of 1,024 rows and 7,168 columns.

#include "weights/converted.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "checkpoint/model_files.h"
#include "support/temp_folder.h"

namespace tandem {
namespace {

constexpr int kRows = 1024;
constexpr int kColumns = 7168;

struct Place {
  int row;
  int column;
  size_t int8_byte;
  size_t int4_byte;
  bool high_nibble = false;
};

constexpr Place kPlaces[] = {{1, 0, 4, 4},
                             {0, 4, 64, 64},
                             {0, 64, 2048, 0, true},
                             {17, 70, 3142, 1094, true},
                             {32, 0, 114688, 57344},
                             {0, 3584, 229376, 229376},
                             {200, 5000, 1650848, 825504},
                             {1023, 7167, 7340031, 3670015, true}};

TEST(Converted, CodesAreWhereTheConverterPutsThem) {
  for (const int bits : {4, 8}) {
    std::string codes(size_t{kRows} * kColumns * bits / 8, '\0');
    std::vector<float> scales(kRows);
    for (int row = 0; row < kRows; ++row) scales[row] = 1.0F + row;
    std::vector<float> expected(size_t{kRows} * kColumns);
    int code = -7;
    for (const Place& place : kPlaces) {
      codes[bits == 8 ? place.int8_byte : place.int4_byte] =
          static_cast<char>(bits == 8 ? code : (code & 15) << (place.high_nibble ? 4 : 0));
      expected[place.row * kColumns + place.column] = code * (bits == 4 ? 16 : 1) * scales[place.row];
      code += 2;
    }
    const test::TempFolder folder;
    const std::string name = fmt::format("_layer_3/_numa_0/INT{}_gate_17_1Byte_", bits);
    folder.write(name + "quant_.kt", codes);
    folder.write(name + "scale_.kt", {reinterpret_cast<const char*>(scales.data()), sizeof(float) * kRows});

    const auto checkpoint = open_weights(folder.path());
    ReadBuffer buffer;
    std::vector<float> actual(expected.size());
    read_floats(find_converted_matrix(*checkpoint, "blk.3.ffn_gate_exps.17", kRows, kColumns, Cut::kRows, 0), buffer,
                actual.data());
    EXPECT_EQ(std::ranges::mismatch(actual, expected).in1 - actual.begin(), std::ssize(actual)) << bits << " bits";
  }
}

}  // namespace
}  // namespace tandem
