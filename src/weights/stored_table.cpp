#include "weights/stored_table.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "checkpoint/gguf/header.h"
#include "weights/published.h"

namespace tandem {

StoredTable::StoredTable(Checkpoint& checkpoint, const std::string& module, int64_t rows, int columns,
                         int published_shards, bool scales_by_block)
    : checkpoint_(&checkpoint), columns_(columns) {
  const char* dtype = scales_by_block ? "F8_E4M3" : "BF16";
  const auto shard_name = [&](int shard) { return fmt::format("{}.shard_{}.weight", module, shard); };
  if (published_shards == 0 || checkpoint.contains(module + ".weight")) {
    add_shard(checkpoint, {module + ".weight", dtype, {rows, columns}});
  } else {
    const int64_t rows_each = ceil_div<int64_t>(rows, published_shards);
    for (int shard = 0; shard == 0 || ends_.back() < rows || checkpoint.contains(shard_name(shard)); ++shard)
      add_shard(checkpoint, {shard_name(shard), dtype, {rows_each, columns}});
  }
  if (first_tensor().dtype != "F8_E4M3") return;
  scales_by_block_ = scales_by_block;
  TensorSpec scales{module + ".weight_scale", "BF16", {}, TensorSpec::Fill::kPositive};
  if (scales_by_block)
    scales = {module + ".scale", "F8_E8M0", {this->rows(), columns / kBlockColumns}, scales.fill, 1, true};
  scales_ = scales_by_block ? &find_tensor(checkpoint, scales) : &find_tensor(checkpoint, scales, {"F16", "F32"});
}

void StoredTable::add_shard(Checkpoint& checkpoint, TensorSpec spec) {
  spec.stays_in_file = true;
  const TensorInfo& tensor = find_present(checkpoint, spec);
  if (tensor.shape.size() != 2 || tensor.shape[0] < 1 || tensor.shape[0] > INT32_MAX || tensor.shape[1] != columns_)
    require_shape(tensor, spec.shape);
  if (!shards_.empty() && tensor.dtype != first_tensor().dtype) refuse_dtype(tensor, first_tensor().dtype);
  if (tensor.dtype != "F8_E4M3") whole_tensor(checkpoint, tensor);  // which refuses other types
  ends_.push_back((ends_.empty() ? 0 : ends_.back()) + tensor.shape[0]);
  shards_.push_back(&tensor);
}

double StoredTable::row_bytes() const {
  if (scales_ != nullptr) return columns_ + (scales_by_block_ ? columns_ / kBlockColumns : 0);
  const Geometry geometry = geometry_of(whole_tensor(*checkpoint_, first_tensor()).format);
  return 1.0 * columns_ * (geometry.lead_bytes + geometry.body_bytes) / geometry.unit_columns;
}

void StoredTable::read(int64_t row, ReadBuffer& buffer, float* values) const {
  const size_t shard = std::ranges::upper_bound(ends_, row) - ends_.begin();
  const TensorInfo& tensor = *shards_.at(shard);
  const size_t in_shard = row - (shard > 0 ? ends_[shard - 1] : 0);
  if (ggml_block_format(tensor.dtype))
    return read_floats(whole_tensor(*checkpoint_, tensor).part(static_cast<int>(in_shard), 1), buffer, values);
  const std::span out(values, columns_);
  read_as_floats(*checkpoint_, tensor, in_shard * columns_, out, buffer.raw);
  if (scales_ != nullptr) {
    const int columns_each = scales_by_block_ ? kBlockColumns : columns_;
    const std::span scales = ReadBuffer::room(buffer.scales, columns_ / columns_each);
    read_as_floats(*checkpoint_, *scales_, scales_by_block_ ? row * scales.size() : 0, scales, buffer.raw);
    for (size_t block = 0; block < scales.size(); ++block) {
      for (float& value : out.subspan(block * columns_each, columns_each)) value *= scales[block];
    }
  }
  if (!std::ranges::all_of(out, [](float value) { return std::isfinite(value); }))
    fail("{}: tensor {} or its scales hold NaN or infinity; download the file again", tensor.file, tensor.name);
}

}  // namespace tandem
