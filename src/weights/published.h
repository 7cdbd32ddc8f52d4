#pragma once

// Finds a matrix among a checkpoint's tensors. Its format goes by their names, dtypes and shapes, never by the config.

#include "weights/source.h"

namespace tandem {

// How a model's publisher stores a kind of matrix. Dummy weights follow it; real files may use any format.
struct Storage {
  Format format = Format::kBf16;
  int group = kBlockColumns;    // columns under one scale of INT4; 0 for all
  bool deepseek_names = false;  // scales are E8M0, and named ".scale"
};

// `module`.weight and its scales. A dummy matrix multiplies its input's RMS by `gain`.
MatrixSource find_matrix(Checkpoint& checkpoint, const std::string& module, int rows, int columns,
                         const Storage& published, float gain = 1);

// `module` or `module`.weight, as [count, rows, columns] or [count * rows, columns], taken as one tall matrix. It holds
// floats, or one of GGUF's types.
MatrixSource find_stacked_matrices(Checkpoint& checkpoint, const std::string& module, int count, int rows, int columns);

// A tensor that needs no other, as a matrix whose rows are its last dimension.
MatrixSource whole_tensor(const Checkpoint& checkpoint, const TensorInfo& tensor);

// Whether a quantiser wrote this tensor only for kernels that quantise activations or the attention cache.
bool is_calibration_tensor(std::string_view name);

}  // namespace tandem
