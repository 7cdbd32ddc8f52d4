#pragma once

#include <vector>

#include "cli/flag_parser.h"

// The flags of SGLang and KTransformers that Tandem does not honour. Each either has no effect, or throws a UsageError
// that says what to do instead.
namespace tandem {

std::vector<FlagGroup> sglang_flags();

}  // namespace tandem
