#include "weights/source.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace tandem {
namespace {

using Fill = TensorSpec::Fill;

constexpr float kFp8CodeRms = 64;
constexpr float kFp4CodeRms = 2.93F;  // of all 16 codes, equally likely

const TensorInfo& find_present(Checkpoint& checkpoint, const TensorSpec& published) {
  const TensorInfo* tensor = checkpoint.find(published);
  if (tensor == nullptr) {
    fail("{} has no tensor {}; check that config.json belongs to these weights, or download them again",
         checkpoint.location(), published.name);
  }
  return *tensor;
}

void require_shape(const TensorInfo& tensor, const std::vector<int64_t>& shape) {
  if (tensor.shape == shape) return;
  fail("{}: tensor {} has shape [{}], but config.json implies [{}] for {}; use the config that came with these weights",
       tensor.file, tensor.name, fmt::join(tensor.shape, ", "), fmt::join(shape, ", "), tensor.dtype);
}

[[noreturn]] void refuse_dtype(const TensorInfo& tensor, std::string_view expected) {
  fail("{}: tensor {} has dtype {}, but {} is expected; use the published checkpoint", tensor.file, tensor.name,
       tensor.dtype, expected);
}

void require_whole_blocks(const std::string& module, int columns) {
  if (columns % kBlockColumns == 0) return;
  fail("{}.weight has {} columns, and only multiples of {} are supported; choose another model", module, columns,
       kBlockColumns);
}

TensorSpec codes_spec(const std::string& module, Format format, int rows, int columns, float rms) {
  const std::string name = module + ".weight";
  if (format == Format::kFp8) return {name, "F8_E4M3", {rows, columns}, Fill::kCentred, kFp8CodeRms};
  if (format == Format::kMxfp4) return {name, "I8", {rows, columns / 2}, Fill::kPackedFp4};
  return {name, "BF16", {rows, columns}, Fill::kCentred, rms};
}

Format format_of(const TensorInfo& codes) {
  if (codes.dtype == "BF16") return Format::kBf16;
  if (codes.dtype == "F8_E4M3") return Format::kFp8;
  if (codes.dtype == "I8" || codes.dtype == "U8") return Format::kMxfp4;
  refuse_dtype(codes, "BF16, F8_E4M3 or I8 (MXFP4)");
}

}  // namespace

const TensorInfo& find_tensor(Checkpoint& checkpoint, const TensorSpec& published,
                              std::initializer_list<std::string_view> also) {
  const TensorInfo& tensor = find_present(checkpoint, published);
  if (tensor.dtype != published.dtype && std::ranges::count(also, tensor.dtype) == 0) {
    refuse_dtype(tensor, published.dtype);
  }
  require_shape(tensor, published.shape);
  return tensor;
}

MatrixSource find_matrix(Checkpoint& checkpoint, const std::string& module, int rows, int columns,
                         const Storage& published, float gain) {
  const float rms = gain / std::sqrt(static_cast<float>(columns));
  const TensorInfo& codes = find_present(checkpoint, codes_spec(module, published.format, rows, columns, rms));
  MatrixSource source{&checkpoint, &codes, nullptr, format_of(codes), rows, columns};
  require_shape(codes, codes_spec(module, source.format, rows, columns, rms).shape);
  require_whole_blocks(module, columns);
  if (source.format == Format::kBf16) return source;

  const std::string name = module + published.scale_suffix;
  if (source.format == Format::kFp8) {
    source.scales = &find_tensor(checkpoint,
                                 {name,
                                  published.float_scales ? "F32" : "F8_E8M0",
                                  {ceil_div(rows, kFp8ScaleSpan), ceil_div(columns, kFp8ScaleSpan)},
                                  Fill::kPositive,
                                  rms / kFp8CodeRms},
                                 {"F32", "F8_E8M0"});
  } else {
    source.scales = &find_tensor(
        checkpoint, {name, "F8_E8M0", {rows, columns / kBlockColumns}, Fill::kPositive, rms / kFp4CodeRms}, {"U8"});
  }
  return source;
}

MatrixSource find_stacked_matrices(Checkpoint& checkpoint, const std::string& module, int count, int rows,
                                   int columns) {
  const float rms = 1 / std::sqrt(static_cast<float>(columns));
  const TensorInfo& codes =
      find_tensor(checkpoint, {module + ".weight", "BF16", {count, rows, columns}, Fill::kCentred, rms});
  require_whole_blocks(module, columns);
  return {&checkpoint, &codes, nullptr, Format::kBf16, count * rows, columns};
}

void require_same_format(const MatrixSource& source, const MatrixSource& peer) {
  if (source.format != peer.format) {
    refuse_dtype(*source.codes, fmt::format("{}, as in {},", peer.codes->dtype, peer.codes->name));
  }
}

PublishedRows MatrixSource::read(int first, int count, std::vector<std::byte>& buffer) const {
  PublishedRows result{format, count, columns};
  const size_t row_bytes = published_row_bytes(format, columns);
  size_t scale_offset = 0;
  size_t scale_bytes = 0;
  if (scales != nullptr) {
    result.float_scales = scales->dtype == "F32";
    const int span = format == Format::kFp8 ? kFp8ScaleSpan : 1;
    const size_t scale_row_bytes = scales->shape[1] * (result.float_scales ? sizeof(float) : 1);
    scale_offset = (first_row + first) / span * scale_row_bytes;
    scale_bytes = ceil_div(count, span) * scale_row_bytes;
  }
  const size_t code_bytes = count * row_bytes;
  if (buffer.size() < code_bytes + scale_bytes) buffer.resize(code_bytes + scale_bytes);
  checkpoint->read(*codes, (first_row + first) * row_bytes, {buffer.data(), code_bytes});
  if (scales != nullptr) checkpoint->read(*scales, scale_offset, {buffer.data() + code_bytes, scale_bytes});
  result.codes = buffer.data();
  result.scales = buffer.data() + code_bytes;
  if (has_non_finite(result)) {
    fail("{}: tensor {} or its scales hold NaN or infinity; download the file again", codes->file, codes->name);
  }
  return result;
}

}  // namespace tandem
