#include "formats/pack.h"

#include <xmmintrin.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

namespace tandem {
namespace {

using RowStarts = std::array<const std::byte*, kPanelRows>;

// Turns four words of each of 16 rows into four lines.
void transpose_words(const RowStarts& rows, size_t offset, std::byte* lines) {
  for (int row = 0; row < kPanelRows; row += 4) {
    __m128 words[4];
    for (int i = 0; i < 4; ++i) words[i] = _mm_loadu_ps(reinterpret_cast<const float*>(rows[row + i] + offset));
    _MM_TRANSPOSE4_PS(words[0], words[1], words[2], words[3]);
    for (int i = 0; i < 4; ++i) _mm_storeu_ps(reinterpret_cast<float*>(lines + i * kLineBytes + row * 4), words[i]);
  }
}

// `row` and `column` say where the panel starts in the source.
void pack_scales(Bf16Format /*format*/, const PublishedRows& /*source*/, int /*row*/, int /*column*/, int /*columns*/,
                 std::byte* /*panel*/) {}

float fp8_scale(const PublishedRows& source, size_t index) {
  return source.float_scales ? load_as<float>(source.scales + index * sizeof(float))
                             : decode_e8m0(static_cast<uint32_t>(source.scales[index]));
}

void pack_scales(Fp8Format /*format*/, const PublishedRows& source, int row, int column, int columns,
                 std::byte* panel) {
  const size_t first = (row / kFp8ScaleSpan) * ceil_div(source.columns, kFp8ScaleSpan) + column / kFp8ScaleSpan;
  for (int span = 0; span < ceil_div(columns, kFp8ScaleSpan); ++span) {
    const float scale = fp8_scale(source, first + span);
    std::memcpy(panel + Fp8Format::scale_offset(columns, span * Fp8Format::kBlocksPerScale), &scale, sizeof scale);
  }
}

void pack_scales(Mxfp4Format /*format*/, const PublishedRows& source, int row, int column, int columns,
                 std::byte* panel) {
  const int blocks = columns / kBlockColumns;
  for (int r = 0; r < kPanelRows; ++r) {
    const size_t source_row = std::min(row + r, source.rows - 1);  // padding needs any finite scale
    const std::byte* scales = source.scales + (source_row * source.columns + column) / kBlockColumns;
    int block = 0;
    for (; block + 4 <= blocks; block += 4) {
      std::memcpy(panel + Mxfp4Format::scale_line_offset(block) + 4 * r, scales + block, 4);
    }
    if (block < blocks) {
      uint32_t word = 0;  // the GPU multiplies by the scales of absent blocks too, so they must be finite
      std::memcpy(&word, scales + block, blocks - block);
      std::memcpy(panel + Mxfp4Format::scale_line_offset(block) + 4 * r, &word, sizeof word);
    }
  }
}

template <class F>
void pack_panels(const PublishedRows& source, int first_column, const Matrix& target, std::byte* destination) {
  const size_t row_bytes = published_row_bytes(source.format, source.columns);
  const size_t skipped_bytes = published_row_bytes(source.format, first_column);
  const std::vector<std::byte> zeros(target.rows % kPanelRows != 0 ? row_bytes : 0);
  for (int index = 0; index < target.panels(); ++index) {
    const int row = index * kPanelRows;
    RowStarts rows{};
    for (int r = 0; r < kPanelRows; ++r) {
      rows[r] = row + r < target.rows ? source.codes + (row + r) * row_bytes + skipped_bytes : zeros.data();
    }
    std::byte* panel = destination + static_cast<size_t>(index) * target.panel_bytes;
    for (int block = 0; block < target.columns / kBlockColumns; ++block) {
      for (int line = 0; line < F::kLines; line += 4) {
        transpose_words(rows, (block * F::kLines + line) * 4, panel + F::block_offset(block) + line * kLineBytes);
      }
    }
    pack_scales(F{}, source, row, first_column, target.columns, panel);
  }
}

// Whether any element has every bit of `mask` set. It has no early exit, so that it vectorises.
template <class T>
bool any_has_all(const std::byte* elements, size_t count, T mask) {
  T found = 0;
  for (size_t i = 0; i < count; ++i) found |= static_cast<T>(load_as<T>(elements + i * sizeof(T)) & mask) == mask;
  return found != 0;
}

}  // namespace

size_t published_row_bytes(Format format, int columns) {
  const size_t lines = with_format(format, [](auto type) { return decltype(type)::kLines; });
  return columns / kBlockColumns * lines * 4;
}

void pack(const PublishedRows& source, int first_column, const Matrix& target, std::byte* destination) {
  with_format(source.format,
              [&](auto type) { pack_panels<decltype(type)>(source, first_column, target, destination); });
}

bool has_non_finite(const PublishedRows& source) {
  const size_t values = static_cast<size_t>(source.rows) * source.columns;
  if (source.format == Format::kBf16) return any_has_all<uint16_t>(source.codes, values, 0x7f80);
  if (source.format == Format::kMxfp4) return any_has_all<uint8_t>(source.scales, values / kBlockColumns, 0xff);
  const size_t scales = ceil_div(source.rows, kFp8ScaleSpan) * ceil_div(source.columns, kFp8ScaleSpan);
  return any_has_all<uint8_t>(source.codes, values, 0x7f) ||
         (source.float_scales ? any_has_all<uint32_t>(source.scales, scales, 0x7f800000)
                              : any_has_all<uint8_t>(source.scales, scales, 0xff));
}

}  // namespace tandem
