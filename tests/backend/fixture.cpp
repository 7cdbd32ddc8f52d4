#include "backend/fixture.h"

#include <algorithm>
#include <cmath>

#include "backend/cpu/cpu_backend.h"
#include "base/error.h"
#include "base/topology.h"
#include "support/gpu.h"
#include "support/workers.h"

namespace tandem::test {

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
  pool = std::make_unique<ThreadPool>(few_workers(3));
  if (on_gpu()) {
    if (const auto obstacle = gpu_obstacle()) GTEST_SKIP() << *obstacle;
    backend = make_test_gpu({.wait_seconds = 20});
  } else {
    try {
      backend = make_cpu_backend(*pool, cpu::choose_kernels(GetParam()));
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
  }
  backend->reserve(
      {.tokens = 512, .sampled_rows = 512, .vocabulary = 4096, .hidden = 4096, .picks = 8, .expert_slices = 3});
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
  const uint8_t shift = choose_scale_shift(matrix.scale_columns, first_column, first_column + columns);
  Matrix packed = Matrix::shaped(matrix.format, rows, columns, shift);
  Bytes bytes(packed.bytes());
  pack(matrix.published(first_row, rows), first_column, packed, bytes.data());
  packed.data = upload(bytes);
  return packed;
}

}  // namespace tandem::test
