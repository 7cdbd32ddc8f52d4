#include "weights/converted.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/error.h"
#include "formats/decoding.h"

namespace tandem {
namespace {

constexpr int kTileRows = 32;
constexpr int kStripeColumns = 3584;

// One part is bands of rows; a band is stripes of columns; a stripe is tiles, row of tiles after row of tiles. A tile
// is two halves of 16 rows. A half has 16 lines, each with a word of four columns from each row. INT4 keeps a tile's
// last 64 columns in the high nibbles.
struct Tiling {
  int rows;
  int columns;
  int bits;

  // Also the height of a band.
  [[nodiscard]] int tile_columns() const { return bits == 4 ? 128 : 64; }
  [[nodiscard]] size_t bytes_of(size_t values) const { return values * bits / 8; }

  // Writes a row's codes as PublishedRows has them. `band` holds the row.
  void untile_row(const std::byte* band, int row, std::byte* codes) const {
    const int top = row / tile_columns() * tile_columns();
    const size_t height = std::min(tile_columns(), rows - top);
    const std::byte* first_word = band + row % kTileRows / 16 * 1024 + row % 16 * 4;
    for (int column = 0; column < columns; column += tile_columns(), codes += kLineBytes) {
      const int left = column / kStripeColumns * kStripeColumns;
      const size_t width = std::min(kStripeColumns, columns - left);
      const std::byte* words = first_word + bytes_of(left * height + (row - top) / kTileRows * kTileRows * width +
                                                     size_t{kTileRows} * (column - left));
      const auto word = [&](int index) { return load_as<uint32_t>(words + index * kLineBytes); };
      uint32_t out[16];
      for (int i = 0; i < 16; ++i) {
        const int source = i / 4 % 2 * 8 + i % 4;
        const int shift = i / 8 * 4;
        // From two's complement to offset binary.
        out[i] = bits == 8 ? word(i)
                           : ((word(source) >> shift & kLowNibbles) | (word(source + 4) >> shift & kLowNibbles) << 4) ^
                                 0x88888888;
      }
      std::memcpy(codes, out, sizeof out);
    }
  }
};

struct Part {
  const TensorInfo* codes;
  const TensorInfo* scales;
};

struct ConvertedReader {
  const Checkpoint* checkpoint;
  std::vector<Part> parts;
  Tiling tiling;
  Cut cut;

  [[nodiscard]] Format format() const { return tiling.bits == 4 ? Format::kInt4Rows : Format::kInt8Rows; }

  PublishedRows operator()(int first, int count, ReadBuffer& buffer) const {
    const int across = cut == Cut::kColumns ? static_cast<int>(parts.size()) : 1;
    const size_t part_row_bytes = tiling.bytes_of(tiling.columns);
    const std::span<std::byte> codes = ReadBuffer::room(buffer.codes, part_row_bytes * across * count);
    const std::span<float> scales = ReadBuffer::room(buffer.scales, static_cast<size_t>(across) * count);
    for (int index = 0; index < std::ssize(parts); ++index) {
      const int part_top = cut == Cut::kRows ? index * tiling.rows : 0;
      const int begin = std::max(first - part_top, 0);
      const int end = std::min(first + count - part_top, tiling.rows);
      if (begin >= end) continue;
      const int band_rows = tiling.tile_columns();
      const int top = begin / band_rows * band_rows;
      const std::span<std::byte> bands =
          ReadBuffer::room(buffer.raw, (std::min(round_up(end, band_rows), tiling.rows) - top) * part_row_bytes);
      checkpoint->read(*parts[index].codes, top * part_row_bytes, bands);
      std::vector<float> part_scales(end - begin);
      read_as_floats(*checkpoint, *parts[index].scales, begin, part_scales, buffer.leads);
      for (int row = begin; row < end; ++row) {
        const size_t cell = static_cast<size_t>(part_top + row - first) * across + index % across;
        tiling.untile_row(&bands[(row / band_rows * band_rows - top) * part_row_bytes], row,
                          &codes[cell * part_row_bytes]);
        // INT4's scales are those of a byte that has the code in its high nibble.
        scales[cell] = part_scales[row - begin] * (tiling.bits == 4 ? 16.0F : 1.0F);
      }
    }
    return {.format = format(),
            .rows = count,
            .columns = across * tiling.columns,
            .codes = codes.data(),
            .trailing = {scales.data(), across, 1, tiling.columns}};
  }
};

}  // namespace

MatrixSource find_converted_matrix(Checkpoint& checkpoint, const std::string& name, int rows, int columns, Cut cut,
                                   int dummy_bits) {
  const auto tensor_name = [&](int part, const char* kind) { return fmt::format("{}.numa.{}.{}", name, part, kind); };
  int count = 1;
  while (checkpoint.contains(tensor_name(count, "weight"))) ++count;
  Tiling tiling{cut == Cut::kRows ? rows / count : rows, cut == Cut::kColumns ? columns / count : columns, dummy_bits};
  const int64_t values = int64_t{tiling.rows} * tiling.columns;
  const auto codes_spec = [&](int part) {
    return TensorSpec{tensor_name(part, "weight"), "I8", {values * tiling.bits / 8}, TensorSpec::Fill::kAnyBits};
  };
  const TensorInfo& first = find_present(checkpoint, codes_spec(0));
  tiling.bits = first.shape == std::vector{values} ? 8 : 4;
  if (values * count != int64_t{rows} * columns || tiling.rows % kTileRows != 0 ||
      tiling.columns % tiling.tile_columns() != 0) {
    fail(
        "{}: {} has {} part(s), into which a {} by {} matrix cannot be tiled; finish the conversion, or use the "
        "model's own",
        checkpoint.location(), name, count, rows, columns);
  }

  ConvertedReader reader{&checkpoint, {}, tiling, cut};
  constexpr float kByteRms = 74;  // of dummy codes, which average below zero; so their scales have both signs
  const float dummy_scale = 1 / std::sqrt(static_cast<float>(columns)) / kByteRms;
  for (int part = 0; part < count; ++part) {
    reader.parts.push_back(
        {&find_tensor(checkpoint, codes_spec(part), {"U8"}),
         &find_tensor(checkpoint,
                      {tensor_name(part, "scale"), "F32", {tiling.rows}, TensorSpec::Fill::kCentred, dummy_scale})});
  }
  return {&first, tiling.bits == 4 ? "AMXINT4" : "AMXINT8", reader.format(), rows, columns, tiling.columns, reader};
}

}  // namespace tandem
