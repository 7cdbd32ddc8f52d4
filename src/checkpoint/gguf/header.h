#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string_view>
#include <vector>

#include "base/file.h"
#include "checkpoint/checkpoint.h"
#include "formats/packed_layout.h"

namespace tandem {

// The tensors of one file, checked to lie inside it. Shapes are slowest first, as in safetensors, and a dtype is ggml's
// name of the type. A tensor of a type that Tandem does not read has no bytes. Adds the file's keys to `metadata`.
std::vector<StoredTensor> read_gguf_header(const ByteSource& file, nlohmann::json& metadata);

// Of a dtype whose blocks hold their own scales.
std::optional<Format> ggml_block_format(std::string_view dtype);

}  // namespace tandem
