#pragma once

// What quantization_config and ModelOpt's hf_quant_config.json say. Real weights are read by their tensors' names,
// types and shapes, so these serve two purposes only: to refuse what tensors cannot show, and to shape dummy weights.

#include <string_view>

#include "checkpoint/config.h"
#include "weights/published.h"

namespace tandem {

// Throws for a method, key or value that Tandem does not know or does not read.
void check_quantization_config(const Config& config);

// How the matrices that have `module` in their names are stored. An empty `module` stands for the routed experts.
Storage read_storage(const Config& config, std::string_view module);

}  // namespace tandem
