#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "base/file.h"
#include "checkpoint/checkpoint.h"

namespace tandem {

inline constexpr const char* kSingleWeightsFile = "model.safetensors";
inline constexpr const char* kWeightsIndexFile = "model.safetensors.index.json";

// The tensors of one file, checked to tile its data exactly. Here and in the index, names are text_model_name()'s.
std::vector<StoredTensor> read_safetensors_header(const ByteSource& file);

// Whether they are kt-kernel's.
bool holds_converted_experts(const std::vector<StoredTensor>& tensors);

// The names of the tensors in each shard. A shard's name is safe to use in a path or a URL.
std::map<std::string, std::vector<std::string>> read_safetensors_index(const std::filesystem::path& index);

}  // namespace tandem
