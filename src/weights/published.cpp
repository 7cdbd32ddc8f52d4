#include "weights/published.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "checkpoint/gguf/header.h"

namespace tandem {
namespace {

using Fill = TensorSpec::Fill;
using Shape = std::vector<int64_t>;

// Of dummy codes.
constexpr float kFp8CodeRms = 64;
constexpr float kFp4CodeRms = 2.93F;
constexpr float kInt4CodeRms = 4.64F;

int64_t element_count(const Shape& shape) {
  return std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies{});
}

// Reads rows out of a tensor of codes, and up to two of scales.
struct TensorReader {
  const Checkpoint* checkpoint;
  const TensorInfo* codes;
  PublishedRows layout;  // without rows
  const TensorInfo* leads = nullptr;
  const TensorInfo* trailing = nullptr;
  bool trailing_divides = false;
  int lead_rows_each = 1;  // that share a row of `leads`

  PublishedRows operator()(int first, int count, ReadBuffer& buffer) const {
    PublishedRows rows = layout;
    rows.rows = count;
    const auto read_rows = [&](const TensorInfo& tensor, size_t row_bytes, std::vector<std::byte>& memory) {
      checkpoint->read(tensor, first * row_bytes, ReadBuffer::room(memory, count * row_bytes));
      return memory.data();
    };
    if (leads != nullptr)
      rows.leads = lead_rows_each == 1 ? read_rows(*leads, rows.lead_row_bytes(), buffer.leads)
                                       : read_shared_leads(first, count, buffer);
    rows.codes = read_rows(*codes, rows.code_row_bytes(), buffer.codes);
    if (trailing == nullptr) return rows;

    ScaleGrid& grid = rows.trailing;
    const size_t top = first / grid.rows_each;
    const std::span<float> scales =
        ReadBuffer::room(buffer.scales, ((first + count - 1) / grid.rows_each + 1 - top) * grid.across);
    read_as_floats(*checkpoint, *trailing, top * grid.across, scales, buffer.raw);
    if (trailing_divides) scales[0] = std::isfinite(scales[0]) ? 1 / scales[0] : NAN;
    grid.values = scales.data();
    grid.first_row = first % grid.rows_each;
    return rows;
  }

  // Gives each row a copy of its own.
  const std::byte* read_shared_leads(size_t first, size_t count, ReadBuffer& buffer) const {
    const size_t bytes = layout.lead_row_bytes();
    const size_t top = first / lead_rows_each;
    const auto shared = ReadBuffer::room(buffer.raw, ((first + count - 1) / lead_rows_each + 1 - top) * bytes);
    checkpoint->read(*leads, top * bytes, shared);
    const auto own = ReadBuffer::room(buffer.leads, count * bytes);
    for (size_t row = 0; row < count; ++row)
      std::copy_n(&shared[((first + row) / lead_rows_each - top) * bytes], bytes, &own[row * bytes]);
    return own.data();
  }

  [[nodiscard]] MatrixSource source(const char* method, int rows) const {
    if (layout.columns % kColumnMultiple != 0) {
      fail("{}: tensor {} has {} columns, and only multiples of {} are supported; choose another model", codes->file,
           codes->name, layout.columns, kColumnMultiple);
    }
    const bool by_row = geometry_of(layout.format).trailer == Trailer::kRowScales;
    return {codes, method, layout.format, rows, layout.columns, by_row ? layout.trailing.columns_each : INT32_MAX,
            *this};
  }
};

class MatrixFinder {
 public:
  MatrixFinder(Checkpoint& checkpoint, const std::string& module, int rows, int columns, const Storage& published,
               float gain)
      : checkpoint_(checkpoint),
        module_(module),
        rows_(rows),
        columns_(columns),
        published_(published),
        rms_(gain / std::sqrt(static_cast<float>(columns))),
        codes_(find_present(checkpoint, codes_spec())),
        reader_{&checkpoint, &codes_, {.columns = columns}} {}

  MatrixSource find() {
    if (codes_.dtype == "F8_E4M3") return fp8();
    if (codes_.dtype == "I32" && checkpoint_.container() != Container::kGguf) return int4(8);
    if (codes_.dtype == "I8" || codes_.dtype == "U8") {
      const TensorInfo& scales = find_scales(fp4_scales_spec());
      if (scales.dtype == "F8_E4M3") return nvfp4(scales);
      return is_float(scales) ? int4(2) : mxfp4(scales);
    }
    MatrixSource source = whole_tensor(checkpoint_, codes_);
    require_shape(codes_, {rows_, columns_});
    return source;
  }

 private:
  static bool is_float(const TensorInfo& tensor) {
    return tensor.dtype == "F32" || tensor.dtype == "BF16" || tensor.dtype == "F16";
  }
  [[nodiscard]] bool has(const char* suffix) const { return checkpoint_.contains(module_ + suffix); }

  // `spec` under the first of these names that the checkpoint has, if it has any.
  [[nodiscard]] TensorSpec as_stored(TensorSpec spec, std::initializer_list<const char*> suffixes) const {
    const auto* suffix = std::ranges::find_if(suffixes, [&](const char* each) { return has(each); });
    spec.name = module_ + (suffix != suffixes.end() ? *suffix : spec.name);
    return spec;
  }

  [[nodiscard]] TensorSpec codes_spec() const {
    for (const auto& [suffix, what] : {std::pair{".qweight", "GPTQ or AWQ"},
                                       {".weight_zero_point", "asymmetric integers"},
                                       {".weight_g_idx", "reordered groups"}}) {
      if (has(suffix)) refuse(what, suffix);
    }
    TensorSpec spec{".weight", "BF16", {rows_, columns_}, Fill::kCentred, rms_};
    switch (published_.format) {
      case Format::kF32:
        spec.dtype = "F32";
        break;
      case Format::kFp8:
      case Format::kFp8Rows:
      case Format::kMxfp8:
        spec = {".weight", "F8_E4M3", {rows_, columns_}, Fill::kCentred, kFp8CodeRms};
        break;
      case Format::kMxfp4:
      case Format::kNvfp4:
        spec = {".weight", published_.format == Format::kMxfp4 ? "I8" : "U8", {rows_, columns_ / 2}, Fill::kAnyBits};
        break;
      case Format::kInt4:
        spec = {".weight_packed", "I32", {rows_, columns_ / 8}, Fill::kAnyBits};
        break;
      default:
        break;
    }
    return as_stored(spec, {".weight", ".weight_packed"});
  }

  [[noreturn]] void refuse(std::string_view what, std::string_view suffix) const {
    fail("{}: tensor {}{} means {}, which Tandem does not read; use a release in one of the formats in docs/models.md",
         checkpoint_.location(), module_, suffix, what);
  }

  const TensorInfo& find_scales(const TensorSpec& spec) {
    return find_present(checkpoint_, as_stored(spec, {".weight_scale_inv", ".weight_scale", ".scale"}));
  }

  // A lone value, one for each row, or a grid of rectangles that are `rows_each` by `columns_each`.
  void use_trailing(const TensorInfo& scales, int rows_each, int columns_each) {
    reader_.trailing = &scales;
    if (element_count(scales.shape) == 1) return;
    if (scales.shape == Shape{rows_} || scales.shape == Shape{rows_, 1}) {
      reader_.layout.trailing.rows_each = 1;
      return;
    }
    const int across = ceil_div(columns_, columns_each);
    require_shape(scales, {ceil_div(rows_, rows_each), across});
    reader_.layout.trailing = {.across = across, .rows_each = rows_each, .columns_each = columns_each};
  }

  MatrixSource finish(Format format, const char* method) {
    reader_.layout.format = format;
    return reader_.source(method, rows_);
  }

  MatrixSource fp8() {
    require_shape(codes_, {rows_, columns_});
    const Shape blocks{ceil_div(rows_, kFp8ScaleSpan), ceil_div(columns_, kFp8ScaleSpan)};
    TensorSpec spec{".weight_scale_inv", "F32", blocks, Fill::kPositive, rms_ / kFp8CodeRms};
    if (published_.deepseek_names) std::tie(spec.name, spec.dtype) = std::pair{".scale", "F8_E8M0"};
    if (published_.format == Format::kFp8Rows)
      std::tie(spec.name, spec.shape) = std::pair{".weight_scale", Shape{rows_, 1}};
    const Shape small_blocks{ceil_div(rows_, kBlockColumns), columns_ / kBlockColumns};
    if (published_.format == Format::kMxfp8) std::tie(spec.dtype, spec.shape) = std::pair{"F8_E8M0", small_blocks};
    const TensorInfo& scales = find_scales(spec);
    if (scales.shape == small_blocks && scales.dtype == "F8_E8M0" && columns_ % kBlockColumns == 0) {
      reader_.leads = &scales;
      reader_.lead_rows_each = kBlockColumns;
      return finish(Format::kMxfp8, "FP8");
    }
    if (scales.shape == Shape{rows_, columns_ / kBlockColumns} && !is_float(scales)) refuse("MXFP8", ".weight");
    if (!is_float(scales) && scales.dtype != "F8_E8M0") refuse_dtype(scales, spec.dtype);
    use_trailing(scales, kFp8ScaleSpan, kFp8ScaleSpan);
    return reader_.layout.trailing.rows_each == 1 ? finish(Format::kFp8Rows, "FP8_PERCHANNEL")
                                                  : finish(Format::kFp8, "FP8");
  }

  [[nodiscard]] TensorSpec fp4_scales_spec() const {
    if (published_.format == Format::kNvfp4)
      return {".weight_scale", "F8_E4M3", {rows_, columns_ / 16}, Fill::kPositive, kFp8CodeRms};
    return {".scale", "F8_E8M0", {rows_, columns_ / kBlockColumns}, Fill::kPositive, rms_ / kFp4CodeRms};
  }

  void require_nibbles(int per_element) {
    if (codes_.shape == Shape{rows_, 2 * columns_ / per_element})
      refuse("8-bit integers", codes_.name.substr(module_.size()));
    require_shape(codes_, {rows_, columns_ / per_element});
    reader_.layout.adjacent_nibbles = true;
  }

  void use_leads(const TensorInfo& scales, int group) {
    require_shape(scales, {rows_, columns_ / group});
    if (columns_ % group != 0)
      refuse(fmt::format("rows that are no whole groups of {}", group), scales.name.substr(module_.size()));
    reader_.leads = &scales;
  }

  MatrixSource mxfp4(const TensorInfo& scales) {
    require_nibbles(2);
    if (scales.dtype != "F8_E8M0" && scales.dtype != "U8") refuse_dtype(scales, "F8_E8M0");
    use_leads(scales, kBlockColumns);
    return finish(Format::kMxfp4, "MXFP4");
  }

  // ModelOpt's global scale multiplies, and that of compressed-tensors divides.
  MatrixSource nvfp4(const TensorInfo& scales) {
    require_nibbles(2);
    use_leads(scales, 16);
    reader_.trailing_divides = codes_.name.ends_with("_packed");
    const TensorInfo& global =
        find_present(checkpoint_, {module_ + (reader_.trailing_divides ? ".weight_global_scale" : ".weight_scale_2"),
                                   "F32",
                                   {},
                                   Fill::kPositive,
                                   rms_ / kFp4CodeRms / kFp8CodeRms});
    if (!is_float(global)) refuse_dtype(global, "F32");
    if (element_count(global.shape) != 1) require_shape(global, {});
    reader_.trailing = &global;
    return finish(Format::kNvfp4, "NVFP4");
  }

  MatrixSource int4(int per_element) {
    require_nibbles(per_element);
    // Codes average below zero, so dummy scales have both signs.
    const int groups = published_.group > 0 ? ceil_div(columns_, published_.group) : 1;
    const TensorInfo& scales =
        find_scales({".weight_scale", "BF16", {rows_, groups}, Fill::kCentred, rms_ / kInt4CodeRms});
    if (!is_float(scales)) refuse_dtype(scales, "BF16");
    const int64_t across = scales.shape.size() == 2 ? std::clamp<int64_t>(scales.shape[1], 1, columns_) : 1;
    const int group = static_cast<int>(columns_ / across);
    if (across > 1 && (columns_ % across != 0 || group % kBlockColumns != 0)) {
      refuse("INT4 groups that are no equal multiples of 32", ".weight_scale");
    }
    if (group == kBlockColumns && scales.dtype != "F32") {
      use_leads(scales, group);
      return finish(scales.dtype == "BF16" ? Format::kInt4 : Format::kQ40, "RAWINT4");
    }
    use_trailing(scales, 1, group);
    return finish(Format::kInt4Rows, "RAWINT4");
  }

  Checkpoint& checkpoint_;
  const std::string& module_;
  int rows_;
  int columns_;
  Storage published_;
  float rms_;
  const TensorInfo& codes_;
  TensorReader reader_;
};

}  // namespace

MatrixSource find_matrix(Checkpoint& checkpoint, const std::string& module, int rows, int columns,
                         const Storage& published, float gain) {
  return MatrixFinder(checkpoint, module, rows, columns, published, gain).find();
}

MatrixSource find_stacked_matrices(Checkpoint& checkpoint, const std::string& module, int count, int rows,
                                   int columns) {
  const TensorSpec spec{checkpoint.contains(module) ? module : module + ".weight",
                        "BF16",
                        {count, rows, columns},
                        Fill::kCentred,
                        1 / std::sqrt(static_cast<float>(columns))};
  const TensorInfo& tensor = find_present(checkpoint, spec);
  // ik_llama.cpp's converter writes the same bytes with two dimensions.
  if (tensor.shape != Shape{int64_t{count} * rows, columns}) require_shape(tensor, spec.shape);
  return whole_tensor(checkpoint, tensor);
}

MatrixSource whole_tensor(const Checkpoint& checkpoint, const TensorInfo& tensor) {
  const bool in_gguf = checkpoint.container() == Container::kGguf;
  std::optional<Format> format = ggml_block_format(tensor.dtype);
  for (const Format plain : {Format::kBf16, Format::kF16, Format::kF32}) {
    if (tensor.dtype == name_of(plain)) format = plain;
  }
  if (!format)
    refuse_dtype(tensor, in_gguf ? "a float, Q4_0 to Q8_0, a K or IQ type, or MXFP4" : "a float, FP8, FP4 or INT4");
  const auto columns =
      static_cast<int>(tensor.shape.empty() ? 1 : std::clamp<int64_t>(tensor.shape.back(), 1, INT32_MAX));
  const TensorReader reader{&checkpoint, &tensor, {.format = *format, .columns = columns}};
  return reader.source(in_gguf ? "LLAMAFILE" : name_of(*format),
                       static_cast<int>(element_count(tensor.shape) / columns));
}

bool is_calibration_tensor(std::string_view name) {
  constexpr std::string_view kEndings[] = {
      ".input_scale", ".input_global_scale", ".weight_shape", ".q_scale", ".k_scale", ".v_scale", ".kv_scale"};
  return std::ranges::any_of(kEndings, [&](std::string_view ending) { return name.ends_with(ending); });
}

}  // namespace tandem
