#pragma once

#include <string_view>

#include "checkpoint/config.h"
#include "weights/published.h"

namespace tandem {

// What quantization_config says of a kind of matrix: BF16 if any of its exclusions mentions `module`, which may be
// empty. Throws, with its name, for a method that Tandem does not read.
Storage read_storage(const Config& config, std::string_view module);

}  // namespace tandem
