#pragma once

#include <vector>

#include "weights/source.h"

namespace tandem {

// A table of embeddings that is too large to load. It stays in its files, in one tensor or in several below each other.
class StoredTable {
 public:
  // Finds `module`.weight, or else the shards `module`.shard_0.weight and so on, with any scales. The publisher cuts
  // the table into `published_shards`, or stores it whole if that is 0. With `scales_by_block`, it is E4M3 with an E8M0
  // scale for each 32 values.
  StoredTable(Checkpoint& checkpoint, const std::string& module, int64_t rows, int columns, int published_shards,
              bool scales_by_block);

  [[nodiscard]] int64_t rows() const { return ends_.back(); }
  [[nodiscard]] int columns() const { return columns_; }
  [[nodiscard]] double row_bytes() const;
  [[nodiscard]] const TensorInfo& first_tensor() const { return *shards_.front(); }

  // Safe from many threads at once. Throws if a value is not finite.
  void read(int64_t row, ReadBuffer& buffer, float* values) const;

 private:
  void add_shard(Checkpoint& checkpoint, TensorSpec spec);

  const Checkpoint* checkpoint_;
  int columns_;
  std::vector<const TensorInfo*> shards_;
  std::vector<int64_t> ends_;           // of each shard's rows
  const TensorInfo* scales_ = nullptr;  // one for the table, or one for each block
  bool scales_by_block_ = false;
};

}  // namespace tandem
