#include "backend/test_matrix.h"

#include <ggml-quants.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <span>

namespace tandem::test {
namespace {

struct GgmlType {
  size_t block_bytes;
  int block_columns;
  void (*decode)(const std::byte* blocks, float* values, int64_t count);
};

template <class Block, void (*Decode)(const Block*, float*, int64_t), int Columns = 256>
constexpr GgmlType kType{sizeof(Block), Columns, [](const std::byte* blocks, float* values, int64_t count) {
                           Decode(reinterpret_cast<const Block*>(blocks), values, count);
                         }};

const std::map<Format, GgmlType> kGgmlTypes{
    {Format::kQ40, kType<block_q4_0, dequantize_row_q4_0, 32>},
    {Format::kQ41, kType<block_q4_1, dequantize_row_q4_1, 32>},
    {Format::kQ50, kType<block_q5_0, dequantize_row_q5_0, 32>},
    {Format::kQ51, kType<block_q5_1, dequantize_row_q5_1, 32>},
    {Format::kQ80, kType<block_q8_0, dequantize_row_q8_0, 32>},
    {Format::kQ2K, kType<block_q2_K, dequantize_row_q2_K>},
    {Format::kQ3K, kType<block_q3_K, dequantize_row_q3_K>},
    {Format::kQ4K, kType<block_q4_K, dequantize_row_q4_K>},
    {Format::kQ5K, kType<block_q5_K, dequantize_row_q5_K>},
    {Format::kQ6K, kType<block_q6_K, dequantize_row_q6_K>},
    {Format::kIq1S, kType<block_iq1_s, dequantize_row_iq1_s>},
    {Format::kIq1M, kType<block_iq1_m, dequantize_row_iq1_m>},
    {Format::kIq2Xxs, kType<block_iq2_xxs, dequantize_row_iq2_xxs>},
    {Format::kIq2Xs, kType<block_iq2_xs, dequantize_row_iq2_xs>},
    {Format::kIq2S, kType<block_iq2_s, dequantize_row_iq2_s>},
    {Format::kIq3Xxs, kType<block_iq3_xxs, dequantize_row_iq3_xxs>},
    {Format::kIq3S, kType<block_iq3_s, dequantize_row_iq3_s>},
    {Format::kIq4Nl, kType<block_iq4_nl, dequantize_row_iq4_nl, 32>},
    {Format::kIq4Xs, kType<block_iq4_xs, dequantize_row_iq4_xs>},
};

double float_value(unsigned code, int exponent_bits, int mantissa_bits) {
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const int exponent = static_cast<int>(code >> mantissa_bits) % (1 << exponent_bits);
  const double fraction = 1.0 * (code % (1U << mantissa_bits)) / (1 << mantissa_bits);
  const double magnitude = std::ldexp(exponent == 0 ? 2 * fraction : 1 + fraction, exponent - bias);
  return code >> (exponent_bits + mantissa_bits) != 0 ? -magnitude : magnitude;
}

template <class T>
void append(Bytes& bytes, T value) {
  const auto raw = std::as_bytes(std::span(&value, 1));
  bytes.insert(bytes.end(), raw.begin(), raw.end());
}

template <class T>
T element(const Bytes& bytes, size_t index) {
  return load_as<T>(&bytes[index * sizeof(T)]);
}

// Without the trailing scale.
double plain_value(const TestMatrix& matrix, size_t i) {
  const auto nibble = [&] { return element<uint8_t>(matrix.codes, i / 2) >> (4 * (i % 2)) & 15; };
  switch (matrix.format) {
    case Format::kBf16:
      return float_value(element<uint16_t>(matrix.codes, i), 8, 7);
    case Format::kF16:
      return float_value(element<uint16_t>(matrix.codes, i), 5, 10);
    case Format::kF32:
      return element<float>(matrix.codes, i);
    case Format::kMxfp8:
      return std::ldexp(float_value(element<uint8_t>(matrix.codes, i), 4, 3),
                        element<uint8_t>(matrix.leads, i / 32) - 127);
    case Format::kMxfp4:
      return std::ldexp(float_value(nibble(), 2, 1), element<uint8_t>(matrix.leads, i / 32) - 127);
    case Format::kNvfp4:
      return float_value(nibble(), 2, 1) * float_value(element<uint8_t>(matrix.leads, i / 16), 4, 3);
    case Format::kInt4:
      return (nibble() - 8) * float_value(element<uint16_t>(matrix.leads, i / 32), 8, 7);
    case Format::kInt4Rows:
      return nibble() - 8;
    case Format::kInt8Rows:
      return element<int8_t>(matrix.codes, i);
    default:
      return float_value(element<uint8_t>(matrix.codes, i), 4, 3);
  }
}

TestMatrix with_values(TestMatrix matrix) {
  const size_t count = static_cast<size_t>(matrix.rows) * matrix.columns;
  if (const auto type = kGgmlTypes.find(matrix.format); type != kGgmlTypes.end()) {
    Floats values(count);
    type->second.decode(matrix.codes.data(), values.data(), std::ssize(values));
    matrix.values.assign(values.begin(), values.end());
    return matrix;
  }
  const size_t rows_each = matrix.format == Format::kFp8 ? 128 : 1;
  const size_t across = (matrix.columns - 1) / matrix.scale_columns + 1;
  for (size_t i = 0; i < count; ++i) {
    const size_t cell = i / matrix.columns / rows_each * across + i % matrix.columns / matrix.scale_columns;
    matrix.values.push_back(plain_value(matrix, i) * (matrix.scales.empty() ? 1 : matrix.scales[cell]));
  }
  return matrix;
}

// Random bytes are drawn until their values have an RMS of about 2^exponent, and a small mean.
const std::vector<Bytes>& random_blocks(const GgmlType& type, int exponent) {
  static std::map<std::pair<const GgmlType*, int>, std::vector<Bytes>> stocks;
  std::vector<Bytes>& stock = stocks[{&type, exponent}];
  std::mt19937 random;
  Bytes block(type.block_bytes);
  Floats values(type.block_columns);
  while (stock.size() < 37) {
    std::ranges::generate(block, [&] { return static_cast<std::byte>(random()); });
    type.decode(block.data(), values.data(), type.block_columns);
    const double mean = std::reduce(values.begin(), values.end(), 0.0) / type.block_columns;
    const double rms =
        std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / type.block_columns);
    if (std::abs(std::log2(rms) - exponent) < 0.7 && std::abs(mean) < 0.3 * rms) stock.push_back(block);
  }
  return stock;
}

void add_random_blocks(TestMatrix& matrix, const GgmlType& type, double rms, std::mt19937& random) {
  const std::vector<Bytes>& stock = random_blocks(type, std::ilogb(rms));
  for (int left = matrix.rows * matrix.columns / type.block_columns; left > 0; --left) {
    const Bytes& block = stock[random() % stock.size()];
    matrix.codes.insert(matrix.codes.end(), block.begin(), block.end());
  }
}

// Calls byte() for the codes of integer formats.
template <class Byte>
void add_plain(TestMatrix& matrix, double rms, std::mt19937& random, Byte byte) {
  const auto about = [&](double size) {
    return static_cast<float>(size * std::uniform_real_distribution(0.5, 1.5)(random));
  };
  const auto sign = [&](int bit) { return random() % 2 << bit; };
  const int count = matrix.rows * matrix.columns;
  const auto each = [&](int values_each, Bytes& bytes, auto draw) {
    for (int i = 0; i < count; i += values_each) append(bytes, draw());
  };
  const auto trailing = [&](int rows_each, int columns_each, double size) {
    matrix.scale_columns = columns_each;
    matrix.scales.resize(static_cast<size_t>(ceil_div(matrix.rows, rows_each)) *
                         ceil_div(matrix.columns, columns_each));
    std::ranges::generate(matrix.scales, [&] { return about(size); });
  };
  const auto normal = [&] { return static_cast<float>(std::normal_distribution(0.0, rms)(random)); };
  const int group = matrix.columns % 96 == 0 ? 96 : matrix.columns % 128 == 0 ? 128 : matrix.columns;
  switch (matrix.format) {
    case Format::kBf16:
      return each(1, matrix.codes, [&] { return static_cast<uint16_t>(bits_of(normal()) >> 16); });
    case Format::kF16:
      return each(1, matrix.codes,
                  [&] { return static_cast<uint16_t>(random() % ((17 + std::ilogb(rms)) << 10) + sign(15)); });
    case Format::kF32:
      return each(1, matrix.codes, normal);
    case Format::kMxfp8:
      each(32, matrix.leads, [&] { return static_cast<uint8_t>(126 + std::ilogb(rms / 100) + random() % 3); });
      return each(1, matrix.codes, [&] { return static_cast<uint8_t>(random() % 127 + sign(7)); });
    case Format::kMxfp4:
      each(32, matrix.leads, [&] { return static_cast<uint8_t>(126 + std::ilogb(rms / 3) + random() % 3); });
      return each(2, matrix.codes, byte);
    case Format::kNvfp4:
      each(16, matrix.leads, [&] { return static_cast<uint8_t>(random() % 127 + sign(7)); });
      trailing(1, matrix.columns, rms / 300);
      return each(2, matrix.codes, byte);
    case Format::kInt4:
      each(32, matrix.leads, [&] { return static_cast<uint16_t>((bits_of(about(rms / 5)) >> 16) + sign(15)); });
      return each(2, matrix.codes, byte);
    case Format::kInt4Rows:
      trailing(1, group, rms / 5);
      return each(2, matrix.codes, byte);
    case Format::kInt8Rows:
      trailing(1, group, rms / 74);
      return each(1, matrix.codes, byte);
    default:
      matrix.format == Format::kFp8 ? trailing(128, 128, rms / 100) : trailing(1, matrix.columns, rms / 100);
      return each(1, matrix.codes, [&] { return static_cast<uint8_t>(random() % 127 + sign(7)); });
  }
}

}  // namespace

TestMatrix TestMatrix::random(Format format, int rows, int columns, std::mt19937& random) {
  TestMatrix matrix{format, rows, columns};
  const double rms = 1 / std::sqrt(columns);
  if (kGgmlTypes.contains(format)) {
    add_random_blocks(matrix, kGgmlTypes.at(format), rms, random);
  } else {
    add_plain(matrix, rms, random, [&] { return static_cast<uint8_t>(random()); });
  }
  return with_values(std::move(matrix));
}

TestMatrix TestMatrix::filled(Format format, int rows, int columns, uint8_t codes) {
  TestMatrix matrix{format, rows, columns};
  if (const auto found = kGgmlTypes.find(format); found != kGgmlTypes.end()) {
    // A block's FP16 factors are among its first and last bytes.
    const GgmlType& type = found->second;
    const size_t first = type.block_columns == 256 ? 4 : geometry_of(format).lead_bytes;
    const size_t end = type.block_bytes - (type.block_columns == 256 ? 4 : 0);
    for (size_t i = 0; i < type.block_bytes * rows * columns / type.block_columns; ++i) {
      append<uint8_t>(matrix.codes, i % type.block_bytes >= first && i % type.block_bytes < end ? codes : 0x3c);
    }
  } else {
    std::mt19937 random;
    add_plain(matrix, 1, random, [&] { return codes; });
  }
  return with_values(std::move(matrix));
}

PublishedRows TestMatrix::published(int first_row, int row_count) const {
  const int rows_each = format == Format::kFp8 ? 128 : 1;
  return {.format = format,
          .rows = row_count,
          .columns = columns,
          .codes = &codes[codes.size() / rows * first_row],
          .leads = leads.empty() ? nullptr : &leads[leads.size() / rows * first_row],
          .adjacent_nibbles = !kGgmlTypes.contains(format),
          .trailing = {scales.data(), (columns - 1) / scale_columns + 1, rows_each, scale_columns, first_row}};
}

std::vector<double> TestMatrix::times(const float* x, int first_row, int row_count) const {
  std::vector<double> result(row_count);
  for (int row = 0; row < row_count; ++row) {
    const double* weights = &values[static_cast<size_t>(first_row + row) * columns];
    result[row] = std::transform_reduce(weights, weights + columns, x, 0.0);
  }
  return result;
}

std::vector<Format> all_formats() {
  std::vector<Format> formats(kFormatCount);
  for (int tag = 0; tag < kFormatCount; ++tag) formats[tag] = static_cast<Format>(tag);
  return formats;
}

bool has_integer_codes(Format format) { return format >= Format::kMxfp4; }

int width_for(Format format, int columns) {
  if (kGgmlTypes.contains(format)) return round_up(columns, kGgmlTypes.at(format).block_columns);
  return round_up(columns, format >= Format::kMxfp8 && format != Format::kNvfp4 ? 32 : 16);
}

float nearest_bf16(double value) {
  int exponent = 0;
  const double fraction = std::frexp(value, &exponent);
  return static_cast<float>(std::ldexp(std::nearbyint(fraction * 256), exponent - 8));
}

}  // namespace tandem::test
