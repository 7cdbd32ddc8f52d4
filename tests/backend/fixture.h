#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "backend/test_matrix.h"
#include "base/thread_pool.h"

namespace tandem::test {

// The norm of the difference over the norm of `expected`; infinite if anything is NaN.
double relative_error(const Floats& actual, const std::vector<double>& expected);
double worst_row_error(const Floats& actual, const std::vector<double>& expected, int width);

// Runs one test body on each back end: "reference", "avx2", "avx512", "avx512_bf16", "amx" and "cuda".
class BackendTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;

  [[nodiscard]] static bool on_gpu() { return GetParam() == "cuda"; }
  [[nodiscard]] static bool multiplies_in_bf16() {
    return on_gpu() || GetParam() == "amx" || GetParam() == "avx512_bf16";
  }
  // With several tokens, AMX rounds those of some formats to BF16 instead, as the GPU does.
  [[nodiscard]] static bool rounds_inputs_to_int8(Format format) {
    return has_integer_codes(format) && GetParam().starts_with("a");
  }
  Floats normal(size_t count, float deviation = 1);
  // Values that the GPU's rounding of inputs leaves alone.
  Floats normal_bf16(size_t count, float deviation = 1);

  template <class T>
  T* upload(const std::vector<T>& values) {
    const size_t bytes = values.size() * sizeof(T);
    std::byte* memory = buffers.emplace_back(backend->allocate(bytes)).get();
    backend->fill(memory, bytes,
                  [&](std::byte* staged) { std::ranges::copy(std::as_bytes(std::span(values)), staged); });
    return reinterpret_cast<T*>(memory);
  }
  template <class T>
  std::vector<T> download(const T* values, size_t count) {
    std::vector<T> result(count);
    backend->run([&] { backend->copy(result.data(), values, count * sizeof(T)); });
    return result;
  }
  // Rows have padding between them, filled with NaN.
  Rows upload_rows(const Floats& values, int width);
  Rows poisoned_rows(int count, int width) {
    return upload_rows(Floats(static_cast<size_t>(count) * width, NAN), width);
  }
  Floats download_rows(Rows rows);
  Matrix upload_matrix(const TestMatrix& matrix, int first_row, int rows, int first_column, int columns);
  Matrix upload_matrix(const TestMatrix& matrix) { return upload_matrix(matrix, 0, matrix.rows, 0, matrix.columns); }

  std::mt19937 random{7};
  std::unique_ptr<ThreadPool> pool;
  std::unique_ptr<Backend> backend;
  std::vector<Buffer> buffers;
};

#define TANDEM_ON_EVERY_BACKEND(Suite)                                                                            \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values("reference", "avx2", "avx512", "avx512_bf16", "amx", "cuda"), \
                           [](const auto& test) { return test.param; })

}  // namespace tandem::test
