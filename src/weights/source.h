#pragma once

// Finds tensors in a checkpoint, and checks their dtypes and shapes against what the model's config implies.

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "formats/pack.h"

namespace tandem {

// How a model's publisher stores a kind of matrix. Dummy weights follow it; real files may use any format, but their
// scales go by this name.
struct Storage {
  Format format = Format::kBf16;
  const char* scale_suffix = ".weight_scale_inv";
  bool float_scales = true;
};

// A matrix in a checkpoint, or consecutive rows of one.
struct MatrixSource {
  const Checkpoint* checkpoint = nullptr;
  const TensorInfo* codes = nullptr;
  const TensorInfo* scales = nullptr;
  Format format = Format::kBf16;
  int rows = 0;
  int columns = 0;
  int first_row = 0;

  // The result points into `buffer`. For FP8, `first` is a multiple of 128. Throws if a value is not finite.
  PublishedRows read(int first, int count, std::vector<std::byte>& buffer) const;
};

// `module`.weight and its scales. A dummy matrix multiplies its input's RMS by `gain`.
MatrixSource find_matrix(Checkpoint& checkpoint, const std::string& module, int rows, int columns,
                         const Storage& published, float gain = 1);

// `module`.weight as BF16 [count, rows, columns], taken as one tall matrix.
MatrixSource find_stacked_matrices(Checkpoint& checkpoint, const std::string& module, int count, int rows, int columns);

// Throws unless the tensor has the published shape, and the published dtype or one of `also`.
const TensorInfo& find_tensor(Checkpoint& checkpoint, const TensorSpec& published,
                              std::initializer_list<std::string_view> also = {});

// For matrices that one kernel call reads together.
void require_same_format(const MatrixSource& source, const MatrixSource& peer);

}  // namespace tandem
