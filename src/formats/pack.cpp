#include "formats/pack.h"

#include <emmintrin.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <vector>

#include "formats/catalog.h"

namespace tandem {
namespace {

using RowStarts = std::array<const std::byte*, kPanelRows>;

void transpose_words(const RowStarts& rows, size_t words, std::byte* lines) {
  size_t word = 0;
  for (; word + 4 <= words; word += 4, lines += size_t{4} * kLineBytes) {
    for (int row = 0; row < kPanelRows; row += 4) {
      __m128 fours[4];
      for (int i = 0; i < 4; ++i) fours[i] = load_as<__m128>(rows[row + i] + 4 * word);
      _MM_TRANSPOSE4_PS(fours[0], fours[1], fours[2], fours[3]);
      for (int i = 0; i < 4; ++i) std::memcpy(lines + i * kLineBytes + row * 4, &fours[i], sizeof fours[i]);
    }
  }
  for (; word < words; ++word, lines += kLineBytes) {
    for (int row = 0; row < kPanelRows; ++row) std::memcpy(lines + row * 4, rows[row] + 4 * word, 4);
  }
}

__m128i part_nibbles(__m128i adjacent) {
  const __m128i even = adjacent & _mm_set1_epi8(15);
  const __m128i odd = _mm_srli_epi16(adjacent, 4) & _mm_set1_epi8(15);
  return _mm_unpacklo_epi8(even, odd) | _mm_slli_epi16(_mm_unpackhi_epi8(even, odd), 4);
}

// Puts part of a row into the order of its spans. What a last span lacks is left alone.
template <class F>
void arrange_row(const PublishedRows& source, size_t row, int first_column, int columns, std::byte* spans) {
  constexpr size_t kLead = F::kGeometry.lead_bytes;
  constexpr size_t kBody = F::kGeometry.body_bytes;
  constexpr int kUnits = F::kGeometry.span_units();
  const bool apart = source.leads != nullptr;
  const size_t first_unit = first_column / F::kGeometry.unit_columns;
  const size_t body_stride = apart ? kBody : kLead + kBody;
  const size_t lead_stride = apart ? kLead : body_stride;
  const std::byte* body = source.codes + row * source.code_row_bytes() + first_unit * body_stride;
  const std::byte* lead = apart ? source.leads + row * source.lead_row_bytes() + first_unit * kLead : body;
  if (!apart) body += kLead;

  const auto copy_unit = [&](size_t unit, size_t divisor) {
    std::byte* span = spans + unit / kUnits * F::kSpanWords * 4;
    std::byte* target = span + F::kLeadWords * 4 + unit % kUnits * kBody;
    std::memcpy(span + unit % kUnits * kLead, lead + unit * lead_stride, kLead / divisor);
    if (kBody == sizeof(__m128i) && source.adjacent_nibbles) {
      __m128i nibbles{};
      std::memcpy(&nibbles, body + unit * body_stride, sizeof nibbles / divisor);
      nibbles = part_nibbles(nibbles);
      std::memcpy(target, &nibbles, sizeof nibbles);
    } else {
      std::memcpy(target, body + unit * body_stride, kBody / divisor);
    }
  };
  const size_t whole_units = columns / F::kGeometry.unit_columns;
  for (size_t unit = 0; unit < whole_units; ++unit) copy_unit(unit, 1);
  if (columns % F::kGeometry.unit_columns != 0) copy_unit(whole_units, 2);
}

template <class F>
void write_trailer(const PublishedRows& source, int first_row, int first_column, const Matrix& target,
                   std::byte* panel) {
  constexpr bool kByRow = F::kTrailer == Trailer::kRowScales;
  const int blocks_each = kByRow ? 1 << target.scale_shift : kFp8ScaleSpan / kBlockColumns;
  for (int block = 0; block < target.blocks(); block += blocks_each) {
    for (int row = 0; row < (kByRow ? kPanelRows : 1); ++row) {
      const float scale =
          source.trailing.at(std::min(first_row + row, source.rows - 1), first_column + block * kBlockColumns);
      std::memcpy(panel + F::trailing_scale_offset(target, block) + row * sizeof scale, &scale, sizeof scale);
    }
  }
}

template <class F>
void pack_panels(const PublishedRows& source, int first_column, const Matrix& target, std::byte* destination) {
  const size_t row_bytes = F::trailer_offset(target.blocks()) / kPanelRows;
  // Most floats are in order as they are.
  const bool in_order = F::kIsFloat && F::kLeadWords == 0 && target.columns % kBlockColumns == 0;
  std::vector<std::byte> arranged(row_bytes * (in_order ? 1 : kPanelRows + 1));
  const std::byte* zeros = &arranged[arranged.size() - row_bytes];
  for (int first_row = 0; first_row < target.rows; first_row += kPanelRows, destination += target.panel_bytes) {
    RowStarts rows{};
    for (int i = 0; i < kPanelRows; ++i) {
      const int row = first_row + i;
      if (row >= target.rows) {
        rows[i] = zeros;
      } else if (in_order) {
        rows[i] = source.codes + row * source.code_row_bytes() + F::span_offset(first_column / 32) / kPanelRows;
      } else {
        rows[i] = &arranged[i * row_bytes];
        arrange_row<F>(source, row, first_column, target.columns, &arranged[i * row_bytes]);
      }
    }
    transpose_words(rows, row_bytes / 4, destination);
    if constexpr (F::kTrailer != Trailer::kNone) write_trailer<F>(source, first_row, first_column, target, destination);
  }
}

// Whether any element has every bit of `mask` set. It has no early exit, so that it vectorises.
template <class T>
TANDEM_INLINE bool any_has_all(const void* elements, size_t count, T mask, size_t stride = sizeof(T)) {
  T found = 0;
  for (size_t i = 0; i < count; ++i) {
    found |= static_cast<T>(load_as<T>(static_cast<const std::byte*>(elements) + i * stride) & mask) == mask;
  }
  return found != 0;
}

bool has_non_finite_codes_or_leads(const PublishedRows& source) {
  constexpr uint16_t kF16Exponent = 0x7c00;
  const Geometry geometry = geometry_of(source.format);
  const size_t values = static_cast<size_t>(source.rows) * source.columns;
  const size_t units = values / geometry.unit_columns;
  const bool apart = source.leads != nullptr;
  const std::byte* first = apart ? source.leads : source.codes;
  const size_t stride = geometry.lead_bytes + (apart ? 0 : geometry.body_bytes);
  const auto any_f16 = [&](size_t offset) { return any_has_all(first + offset, units, kF16Exponent, stride); };
  switch (source.format) {
    case Format::kBf16:
      return any_has_all<uint16_t>(source.codes, values, 0x7f80);
    case Format::kF16:
      return any_has_all(source.codes, values, kF16Exponent);
    case Format::kF32:
      return any_has_all<uint32_t>(source.codes, values, 0x7f800000);
    case Format::kFp8:
    case Format::kFp8Rows:
      return any_has_all<uint8_t>(source.codes, values, 0x7f);
    case Format::kMxfp8:
      return any_has_all<uint8_t>(source.codes, values, 0x7f) || any_has_all<uint8_t>(first, units, 0xff, stride);
    case Format::kMxfp4:
      return any_has_all<uint8_t>(first, units, 0xff, stride);
    case Format::kNvfp4:
      return any_has_all<uint8_t>(first, values / kColumnMultiple, 0x7f);
    case Format::kInt4:
      return any_has_all<uint16_t>(first, units, 0x7f80);
    case Format::kInt4Rows:
    case Format::kInt8Rows:
      return false;
    case Format::kQ41:
    case Format::kQ51:
    case Format::kQ4K:
    case Format::kQ5K:
      return any_f16(0) || any_f16(2);
    case Format::kQ2K:
      return any_f16(stride - 4) || any_f16(stride - 2);
    case Format::kQ3K:
    case Format::kQ6K:
      return any_f16(stride - 2);
    case Format::kIq1M:  // its factor's exponent is spread over two nibbles
      return any_has_all<uint32_t>(first + stride - 4, units, 0x7000c000, stride);
    default:
      return any_f16(0);
  }
}

}  // namespace

size_t PublishedRows::code_row_bytes() const {
  const Geometry geometry = geometry_of(format);
  const size_t unit_bytes = geometry.body_bytes + (leads != nullptr ? 0 : geometry.lead_bytes);
  return unit_bytes * columns / geometry.unit_columns;
}

size_t PublishedRows::lead_row_bytes() const {
  const Geometry geometry = geometry_of(format);
  return static_cast<size_t>(geometry.lead_bytes) * columns / geometry.unit_columns;
}

uint8_t choose_scale_shift(int columns_each, int first, int end) {
  if (first / columns_each == (end - 1) / columns_each) return kWholeRowShift;
  return std::countr_zero(static_cast<unsigned>(columns_each | first | round_up(end, kBlockColumns)) / kBlockColumns);
}

void pack(const PublishedRows& source, int first_column, const Matrix& target, std::byte* destination) {
  AllFormats::visit(source.format, [&]<class F>(F) { pack_panels<F>(source, first_column, target, destination); });
}

bool has_non_finite(const PublishedRows& source) {
  const ScaleGrid& grid = source.trailing;
  const size_t scales =
      grid.values == nullptr
          ? 0
          : static_cast<size_t>((grid.first_row + source.rows - 1) / grid.rows_each + 1) * grid.across;
  return has_non_finite_codes_or_leads(source) || any_has_all<uint32_t>(grid.values, scales, 0x7f800000);
}

void unpack_row(const Matrix& matrix, int row, float* weights) {
  const std::byte* panel = matrix.panel(row / kPanelRows);
  AllFormats::visit(matrix.format, [&]<class F>(F) {
#pragma GCC unroll 1
    for (int column = 0; column < matrix.columns; ++column) {
      weights[column] = weight_at<F>(matrix, panel, row % kPanelRows, column);
    }
  });
}

}  // namespace tandem
