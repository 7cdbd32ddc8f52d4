#pragma once

#include <memory>

#include "backend/collectives.h"

namespace tandem {

// For ranks that run on the CPU. After abort(), all_reduce() throws.
std::unique_ptr<Collectives> make_cpu_collectives(int ranks);

}  // namespace tandem
