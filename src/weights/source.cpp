#include "weights/source.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "base/error.h"

namespace tandem {
namespace {

template <class T>
void transpose(const void* source, size_t rows, size_t columns, void* target) {
  for (size_t column = 0; column < columns; ++column) {
    for (size_t row = 0; row < rows; ++row) {
      static_cast<T*>(target)[column * rows + row] = static_cast<const T*>(source)[row * columns + column];
    }
  }
}

// Transposed, a source's rows are columns, whose FP8 scales must start every kFp8ScaleSpan. This is the row to start at
// for that, with those before it going last. There is none if both ends are partial blocks.
std::optional<int> aligned_start(const MatrixSource& source) {
  if (source.format == Format::kBf16 || source.format == Format::kF16) return 0;
  if (source.format != Format::kFp8) return std::nullopt;
  const int partial = round_up(source.first_row, kFp8ScaleSpan) - source.first_row;
  if (partial == 0 || partial >= source.rows) return 0;
  return (source.rows - partial) % kFp8ScaleSpan == 0 ? std::optional(partial) : std::nullopt;
}

// All of the result's rows. `start` is aligned_start()'s.
PublishedRows read_transposed(const MatrixSource& source, Format format, int start, ReadBuffer& buffer) {
  PublishedRows result{format, source.columns, source.rows};
  std::byte* target = ReadBuffer::room(buffer.codes, result.code_row_bytes() * result.rows).data();
  result.codes = target;
  ReadBuffer own;
  if (format == Format::kF32) {
    std::vector<float> weights(static_cast<size_t>(source.rows) * source.columns);
    read_floats(source, own, weights.data());
    transpose<float>(weights.data(), source.rows, source.columns, target);
    return result;
  }
  const PublishedRows original = source.read(0, source.rows, own);
  if (format != Format::kFp8) {
    transpose<uint16_t>(original.codes, source.rows, source.columns, target);
    return result;
  }
  transpose<uint8_t>(original.codes, source.rows, source.columns, target);
  for (std::byte* row = target; row < target + result.code_row_bytes() * result.rows; row += source.rows)
    std::rotate(row, row + start, row + source.rows);
  buffer.scales.clear();
  for (int column = 0; column < source.columns; column += kFp8ScaleSpan) {
    for (int row = 0; row < source.rows; row += kFp8ScaleSpan)
      buffer.scales.push_back(original.trailing.at((start + row) % source.rows, column));
  }
  result.trailing = {buffer.scales.data(), ceil_div(source.rows, kFp8ScaleSpan), kFp8ScaleSpan, kFp8ScaleSpan};
  return result;
}

}  // namespace

MatrixSource MatrixSource::part(int first, int count) const {
  MatrixSource result = *this;
  result.first_row += first;
  result.rows = count;
  return result;
}

MatrixSource MatrixSource::column_part(Range range) const {
  MatrixSource result = *this;
  result.first_column += range.first;
  result.columns = range.count;
  return result;
}

Matrix MatrixSource::shape(int row_count, int first, int end) const {
  return Matrix::shaped(format, row_count, end - first,
                        choose_scale_shift(scale_columns, first_column + first, first_column + end));
}

PublishedRows MatrixSource::read(int first, int count, ReadBuffer& buffer) const {
  const PublishedRows result = reader(first_row + first, count, buffer);
  if (has_non_finite(result)) {
    fail("{}: tensor {} or its scales hold NaN or infinity; download the file again", tensor->file, tensor->name);
  }
  return result;
}

void read_packed(const MatrixSource& source, int first_row, int first_column, const Matrix& target, ReadBuffer& buffer,
                 std::byte* destination) {
  // In pieces that are still in the core's cache when they are packed.
  constexpr size_t kPieceBytes = size_t{512} << 10;
  const int piece_rows = round_up<int>(kPieceBytes * kPanelRows / source.shape().panel_bytes + 1, kFp8ScaleSpan);
  for (int done = 0; done < target.rows; done += piece_rows) {
    Matrix piece = target;
    piece.rows = std::min(piece_rows, target.rows - done);
    pack(source.read(first_row + done, piece.rows, buffer), source.first_column + first_column, piece, destination);
    destination += piece.bytes();
  }
}

void read_floats(const MatrixSource& source, ReadBuffer& buffer, float* weights) {
  Matrix matrix = source.shape();
  std::vector<std::byte> packed(matrix.bytes());
  read_packed(source, 0, 0, matrix, buffer, packed.data());
  matrix.data = packed.data();
  for (int row = 0; row < matrix.rows; ++row)
    unpack_row(matrix, row, weights + static_cast<size_t>(row) * matrix.columns);
}

MatrixSource rounded_to_int8(const MatrixSource& source) {
  const auto reader = [source](int first, int count, ReadBuffer& buffer) {
    const size_t columns = source.columns;
    std::vector<float> weights(count * columns);
    read_floats(source.part(first, count), buffer, weights.data());
    const std::span<std::byte> codes = ReadBuffer::room(buffer.codes, weights.size());
    const std::span<float> scales = ReadBuffer::room(buffer.scales, count);
    for (int row = 0; row < count; ++row) {
      const std::span<const float> values = std::span(weights).subspan(row * columns, columns);
      float peak = 1e-30F;
      for (const float value : values) peak = std::max(peak, std::abs(value));
      scales[row] = peak / 127;
      std::ranges::transform(values, &codes[row * columns], [factor = 127 / peak](float value) {
        return static_cast<std::byte>(static_cast<int>(value * factor + std::copysign(0.5F, value)));
      });
    }
    return PublishedRows{.format = Format::kInt8Rows,
                         .rows = count,
                         .columns = source.columns,
                         .codes = codes.data(),
                         .trailing = {.values = scales.data(), .rows_each = 1}};
  };
  return {source.tensor, source.method, Format::kInt8Rows, source.rows, source.columns, INT32_MAX, reader};
}

std::vector<int> transpose_each(std::vector<MatrixSource>& sources) {
  const bool exact = std::ranges::all_of(sources, [](const auto& source) { return aligned_start(source).has_value(); });
  std::vector<int> starts;
  for (MatrixSource& source : sources) {
    const Format format = exact ? source.format : Format::kF32;
    const int start = starts.emplace_back(exact ? aligned_start(source).value_or(0) : 0);
    const auto reader = [source, format, start](int first, int count, ReadBuffer& buffer) {
      PublishedRows rows = read_transposed(source, format, start, buffer);
      rows.codes += first * rows.code_row_bytes();
      rows.rows = count;
      rows.trailing.first_row = first;
      return rows;
    };
    const int scale_columns = format == Format::kFp8 && source.rows > kFp8ScaleSpan ? kFp8ScaleSpan : INT32_MAX;
    source = {source.tensor, source.method, format, source.columns, source.rows, scale_columns, reader};
  }
  return starts;
}

void require_same_format(const MatrixSource& source, const MatrixSource& peer) {
  if (source.format == peer.format && source.scale_columns == peer.scale_columns) return;
  fail("{}: tensor {} ({}) is not stored like {} ({}), and a layer's experts must be alike; use another release",
       source.tensor->file, source.tensor->name, source.method, peer.tensor->name, peer.method);
}

const TensorInfo& find_present(Checkpoint& checkpoint, const TensorSpec& published) {
  const TensorInfo* tensor = checkpoint.find(published);
  if (tensor == nullptr) {
    fail("{} has no tensor {}; check that config.json belongs to these weights, or download them again",
         checkpoint.location(), checkpoint.stored_name(published.name));
  }
  return *tensor;
}

const TensorInfo& find_tensor(Checkpoint& checkpoint, const TensorSpec& published,
                              std::initializer_list<std::string_view> also) {
  const TensorInfo& tensor = find_present(checkpoint, published);
  if (tensor.dtype != published.dtype && std::ranges::count(also, tensor.dtype) == 0) {
    refuse_dtype(tensor, published.dtype);
  }
  require_shape(tensor, published.shape);
  return tensor;
}

void require_shape(const TensorInfo& tensor, const std::vector<int64_t>& shape) {
  const auto squeezed = [](std::vector<int64_t> extents) { return std::erase(extents, 1), extents; };
  if (squeezed(tensor.shape) == squeezed(shape)) return;
  fail("{}: tensor {} has shape [{}], but config.json implies [{}] for {}; use the config that came with these weights",
       tensor.file, tensor.name, fmt::join(tensor.shape, ", "), fmt::join(shape, ", "), tensor.dtype);
}

void refuse_dtype(const TensorInfo& tensor, std::string_view expected) {
  fail("{}: tensor {} has dtype {}, but {} is expected; use a release in one of the formats in docs/models.md",
       tensor.file, tensor.name, tensor.dtype, expected);
}

void read_as_floats(const Checkpoint& checkpoint, const TensorInfo& tensor, size_t first, std::span<float> values,
                    std::vector<std::byte>& buffer) {
  const auto convert = [&]<class Stored>(float (*decode)(Stored)) {
    const std::span<std::byte> stored = ReadBuffer::room(buffer, values.size() * sizeof(Stored));
    checkpoint.read(tensor, first * sizeof(Stored), stored);
    for (size_t i = 0; i < values.size(); ++i) values[i] = decode(load_as<Stored>(&stored[i * sizeof(Stored)]));
  };
  if (tensor.dtype == "F32") {
    checkpoint.read(tensor, first * sizeof(float), std::as_writable_bytes(values));
  } else if (tensor.dtype == "BF16") {
    convert(+[](Bf16 code) { return to_float(code); });
  } else if (tensor.dtype == "F16") {
    convert(+[](uint16_t code) { return (code & 0x7c00) == 0x7c00 ? NAN : decode_f16(code); });
  } else if (tensor.dtype == "F8_E4M3") {
    convert(+[](uint8_t code) { return (code & 0x7f) == 0x7f ? NAN : decode_e4m3(code); });
  } else {
    convert(+[](uint8_t code) { return code == 0xff ? NAN : decode_e8m0(code); });
  }
}

}  // namespace tandem
