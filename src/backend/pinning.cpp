#include "backend/pinning.h"

#include <unistd.h>

#include <utility>

namespace tandem {

SharedBlock allocate_mapped_up_to(Backend& backend, size_t bytes) {
  constexpr size_t kLeastBytes = size_t{1} << 20;
  for (; bytes > kLeastBytes; bytes /= 2) {
    if (Buffer memory = backend.try_allocate_mapped(bytes)) return {std::move(memory), bytes};
  }
  return {backend.allocate_mapped(bytes), bytes};
}

// WSL2 offers the GPU through this device, in containers too.
bool runs_under_wsl() { return access("/dev/dxg", F_OK) == 0; }

std::string pinning_remedy(bool wsl) {
  if (wsl)
    return "Under WSL2 it is Windows that limits pinned RAM, whatever `ulimit -l` says. Native Linux has no such cap";
  return "Free some RAM, raise a container's memory limit, or run `ulimit -l unlimited` (docker's --ulimit memlock=-1)";
}

}  // namespace tandem
