#include "formats/packed_layout.h"

#include <algorithm>

#include "formats/catalog.h"

namespace tandem {
namespace {

constexpr auto kNames = AllFormats::table([]<class F>(F /*format*/) { return F::kName; });
constexpr auto kGeometries = AllFormats::table([]<class F>(F /*format*/) { return F::kGeometry; });

size_t span_bytes(Format format, int columns) {
  const Geometry geometry = geometry_of(format);
  return size_t{kLineBytes} * geometry.span_words() * ceil_div(columns, geometry.span_blocks() * kBlockColumns);
}

}  // namespace

const char* name_of(Format format) { return kNames.at(static_cast<size_t>(format)); }

Geometry geometry_of(Format format) { return kGeometries.at(static_cast<size_t>(format)); }

int cut_columns(Format format) { return std::max(kFp8ScaleSpan, geometry_of(format).unit_columns); }

int group_columns(Format format) {
  const Geometry geometry = geometry_of(format);
  return geometry.trailer == Trailer::kPanelScales ? kFp8ScaleSpan : geometry.unit_columns;
}

Matrix Matrix::shaped(Format format, int rows, int columns, uint8_t scale_shift) {
  size_t bytes = span_bytes(format, columns);
  const Trailer trailer = geometry_of(format).trailer;
  if (trailer == Trailer::kPanelScales) {
    bytes += round_up<size_t>(sizeof(float) * ceil_div(columns, kFp8ScaleSpan), kLineBytes);
  } else if (trailer == Trailer::kRowScales) {
    bytes += size_t{kLineBytes} * ceil_div(columns, kBlockColumns << scale_shift);
  }
  return {nullptr, rows, columns, static_cast<uint32_t>(bytes), format, scale_shift};
}

Matrix Matrix::tail_shape(int first) const {
  const auto bytes = static_cast<uint32_t>(first < columns ? panel_bytes - span_bytes(format, first) : 0);
  return {nullptr, rows, columns - first, bytes, format, scale_shift};
}

}  // namespace tandem
