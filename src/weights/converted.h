#pragma once

// The routed experts of a directory that kt-kernel's converter wrote as AMXINT4 or AMXINT8. It cuts each expert's width
// into equal parts, and stores each part in AMX tiles with a scale for each row.

#include "weights/source.h"

namespace tandem {

enum class Cut : uint8_t { kRows, kColumns };  // gate and up are cut the first way, and down the second

// `name` is like blk.3.ffn_gate_exps.17. The files give the part count and the bits; `dummy_bits` stands in for them.
MatrixSource find_converted_matrix(Checkpoint& checkpoint, const std::string& name, int rows, int columns, Cut cut,
                                   int dummy_bits);

}  // namespace tandem
