#pragma once

// Matrices and tensors in a checkpoint, checked against the dtypes and shapes that the model's config implies.

#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "base/shard.h"
#include "checkpoint/checkpoint.h"
#include "formats/pack.h"

namespace tandem {

// Memory for what a load job reads. It only grows, and each use overwrites it.
struct ReadBuffer {
  std::vector<std::byte> codes;
  std::vector<std::byte> leads;
  std::vector<std::byte> raw;
  std::vector<float> scales;

  template <class T>
  static std::span<T> room(std::vector<T>& memory, size_t count) {
    if (memory.size() < count) memory.resize(count);
    return {memory.data(), count};
  }
};

// A matrix in a checkpoint, or a rectangle of one.
struct MatrixSource {
  // Gives `count` whole rows from `first` on, which point into the buffer.
  using Reader = std::function<PublishedRows(int first, int count, ReadBuffer& buffer)>;

  const TensorInfo* tensor = nullptr;  // for messages
  const char* method = "";             // what --kt-method calls the format
  Format format = Format::kBf16;
  int rows = 0;
  int columns = 0;
  int scale_columns = INT32_MAX;  // under one trailing scale
  Reader reader;
  int first_row = 0;
  int first_column = 0;

  // `first` is a multiple of kPanelRows.
  [[nodiscard]] MatrixSource part(int first, int count) const;
  [[nodiscard]] MatrixSource part(Range row_range) const { return part(row_range.first, row_range.count); }
  // The range starts at a multiple of group_columns().
  [[nodiscard]] MatrixSource column_part(Range range) const;
  // Of `row_count` rows when packed, from column `first` to `end`.
  [[nodiscard]] Matrix shape(int row_count, int first, int end) const;
  [[nodiscard]] Matrix shape() const { return shape(rows, 0, columns); }
  // They are whole. Throws if a value is not finite.
  PublishedRows read(int first, int count, ReadBuffer& buffer) const;
};

// Reads and packs the part of `source` that starts at (first_row, first_column) and has the shape of `target`.
void read_packed(const MatrixSource& source, int first_row, int first_column, const Matrix& target, ReadBuffer& buffer,
                 std::byte* destination);

// Every weight, row after row.
void read_floats(const MatrixSource& source, ReadBuffer& buffer, float* weights);

// With a scale for each row. It loses precision, so it is only for what cannot change the output.
MatrixSource rounded_to_int8(const MatrixSource& source);

// Exchanges rows and columns. They stay of one format: F32, where their own cannot hold that exactly. To keep FP8, a
// source's columns may be rotated. The result has, for each source, the former row that is now its first column.
std::vector<int> transpose_each(std::vector<MatrixSource>& sources);

// For matrices that one kernel call reads together.
void require_same_format(const MatrixSource& source, const MatrixSource& peer);

// Each throws unless the tensor is there.
const TensorInfo& find_present(Checkpoint& checkpoint, const TensorSpec& published);
// It must also have the published shape, and the published dtype or one of `also`.
const TensorInfo& find_tensor(Checkpoint& checkpoint, const TensorSpec& published,
                              std::initializer_list<std::string_view> also = {});

// Dimensions of 1 do not count, as llama.cpp's tools drop them.
void require_shape(const TensorInfo& tensor, const std::vector<int64_t>& shape);
[[noreturn]] void refuse_dtype(const TensorInfo& tensor, std::string_view expected);

// Elements of an F32, BF16, F16, E4M3 or E8M0 tensor. NaN and infinity stay so.
void read_as_floats(const Checkpoint& checkpoint, const TensorInfo& tensor, size_t first, std::span<float> values,
                    std::vector<std::byte>& buffer);

}  // namespace tandem
