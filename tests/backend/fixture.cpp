#include "backend/fixture.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "backend/cpu/cpu_backend.h"
#include "backend/gpu.h"
#include "base/error.h"
#include "base/topology.h"

namespace tandem::test {
namespace {

double e4m3_value(int code) {
  const int exponent = (code >> 3) & 15;
  const double fraction = (code & 7) / 8.0;
  const double magnitude = exponent == 0 ? std::ldexp(fraction, -6) : std::ldexp(1 + fraction, exponent - 7);
  return code >= 128 ? -magnitude : magnitude;
}

double e2m1_value(int code) {
  constexpr std::array kMagnitudes{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  return code >= 8 ? -kMagnitudes[code - 8] : kMagnitudes[code];
}

template <class T>
void append(std::vector<std::byte>& bytes, T value) {
  const auto raw = std::as_bytes(std::span(&value, 1));
  bytes.insert(bytes.end(), raw.begin(), raw.end());
}

}  // namespace

float nearest_bf16(double value) {
  int exponent = 0;
  const double fraction = std::frexp(value, &exponent);
  return static_cast<float>(std::ldexp(std::nearbyint(fraction * 256), exponent - 8));
}

TestMatrix TestMatrix::random(Format format, int rows, int columns, std::mt19937& random) {
  TestMatrix matrix{format, rows, columns};
  const double rms = 1 / std::sqrt(columns);
  const size_t count = static_cast<size_t>(rows) * columns;
  if (format == Format::kBf16) {
    for (size_t i = 0; i < count; ++i) {
      const float value = nearest_bf16(std::normal_distribution(0.0, rms)(random));
      append<uint16_t>(matrix.codes, bits_of(value) >> 16);
      matrix.values.push_back(value);
    }
  } else if (format == Format::kFp8) {
    matrix.float_scales = true;
    const int spans = ceil_div(columns, 128);
    Floats scales(static_cast<size_t>(ceil_div(rows, 128)) * spans);
    for (float& scale : scales) {
      scale = static_cast<float>(rms / 100 * std::uniform_real_distribution(0.5, 1.5)(random));
      append(matrix.scales, scale);
    }
    for (size_t i = 0; i < count; ++i) {
      const int code = static_cast<int>(random() % 127 + random() % 2 * 128);
      append<uint8_t>(matrix.codes, code);
      matrix.values.push_back(e4m3_value(code) * scales[i / columns / 128 * spans + i % columns / 128]);
    }
  } else {
    int exponent = 0;
    for (size_t i = 0; i < count; i += 2) {
      if (i % 32 == 0) {
        exponent = std::ilogb(rms / 3) - 1 + static_cast<int>(random() % 3);
        append<uint8_t>(matrix.scales, 127 + exponent);
      }
      const int codes = static_cast<int>(random() % 256);
      append<uint8_t>(matrix.codes, codes);
      matrix.values.push_back(std::ldexp(e2m1_value(codes % 16), exponent));
      matrix.values.push_back(std::ldexp(e2m1_value(codes / 16), exponent));
    }
  }
  return matrix;
}

std::vector<double> TestMatrix::times(const float* x, int first_row, int row_count) const {
  std::vector<double> result(row_count);
  for (int row = 0; row < row_count; ++row) {
    const double* weights = &values[static_cast<size_t>(first_row + row) * columns];
    for (int column = 0; column < columns; ++column) result[row] += weights[column] * x[column];
  }
  return result;
}

double relative_error(const Floats& actual, const std::vector<double>& expected) {
  if (actual.size() != expected.size()) return INFINITY;
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    error += (actual[i] - expected[i]) * (actual[i] - expected[i]);
    size += expected[i] * expected[i];
  }
  return std::isnan(error) ? INFINITY : std::sqrt(error / size);
}

double worst_row_error(const Floats& actual, const std::vector<double>& expected, int width) {
  if (actual.size() != expected.size()) return INFINITY;
  double worst = 0;
  for (int i = 0; i < std::ssize(actual); i += width) {
    worst = std::max(worst, relative_error({actual.begin() + i, actual.begin() + i + width},
                                           {expected.begin() + i, expected.begin() + i + width}));
  }
  return worst;
}

void BackendTest::SetUp() {
  const std::vector<Processor> processors = usable_processors();
  pool = std::make_unique<ThreadPool>(choose_workers(processors, std::min<int>(3, processors.size()), {}));
  if (on_gpu()) {
    if (const auto obstacle = gpu_obstacle()) GTEST_SKIP() << *obstacle;
    backend = make_gpu_backend({.wait_seconds = 20});
  } else {
    try {
      backend = make_cpu_backend(*pool, cpu::choose_kernels(GetParam()));
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
  }
  backend->reserve({.tokens = 512, .sampled_rows = 512, .vocabulary = 4096, .hidden = 4096, .picks = 8});
}

Floats BackendTest::normal(size_t count, float deviation) {
  Floats values(count);
  std::normal_distribution<float> distribution(0, deviation);
  for (float& value : values) value = distribution(random);
  return values;
}

Floats BackendTest::normal_bf16(size_t count, float deviation) {
  Floats values = normal(count, deviation);
  for (float& value : values) value = nearest_bf16(value);
  return values;
}

Rows BackendTest::upload_rows(const Floats& values, int width) {
  const int count = static_cast<int>(values.size()) / width;
  const int stride = round_up(width, 4) + 4;
  Floats padded(static_cast<size_t>(count) * stride, NAN);
  for (size_t row = 0; row < values.size() / width; ++row)
    std::copy_n(&values[row * width], width, &padded[row * stride]);
  return {upload(padded), count, width, stride};
}

Floats BackendTest::download_rows(Rows rows) {
  const Floats padded = download(rows.data, static_cast<size_t>(rows.count) * rows.stride);
  Floats values;
  for (size_t i = 0; i < padded.size(); ++i) {
    if (static_cast<int>(i % rows.stride) < rows.width) {
      values.push_back(padded[i]);
    } else if (!std::isnan(padded[i])) {
      ADD_FAILURE() << "the padding after row " << i / rows.stride << " was written";
      break;
    }
  }
  return values;
}

Matrix BackendTest::upload_matrix(const TestMatrix& matrix, int first_row, int rows, int first_column, int columns) {
  const size_t skipped_scales = matrix.format == Format::kFp8     ? first_row / 128 * ceil_div(matrix.columns, 128) * 4
                                : matrix.format == Format::kMxfp4 ? first_row * matrix.columns / 32
                                                                  : 0;
  Matrix packed = Matrix::shaped(matrix.format, rows, columns);
  std::vector<std::byte> bytes(packed.bytes());
  pack({matrix.format, rows, matrix.columns, &matrix.codes[matrix.codes.size() / matrix.rows * first_row],
        matrix.scales.data() + skipped_scales, matrix.float_scales},
       first_column, packed, bytes.data());
  packed.data = upload(bytes);
  return packed;
}

}  // namespace tandem::test
