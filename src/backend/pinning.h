#pragma once

// Pinned RAM can be scarce. Under WSL2, Windows may cap it near 1 GB in all, and refuse more than 2 GB in one call.

#include <cstddef>
#include <string>

#include "backend/backend.h"

namespace tandem {

// Large amounts are pinned in pieces of at most about this size, so that a cap costs only what lies beyond it.
inline constexpr size_t kPinnedPieceBytes = size_t{128} << 20;

struct SharedBlock {
  Buffer memory;
  size_t bytes = 0;
};

// Backend::allocate_mapped() for uses that can do with less: it halves `bytes` until the system agrees.
SharedBlock allocate_mapped_up_to(Backend& backend, size_t bytes);

bool runs_under_wsl();
// What a user can do when the system refuses to pin RAM, as a sentence without its full stop.
std::string pinning_remedy(bool wsl = runs_under_wsl());

}  // namespace tandem
