#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/cuda/launchers.h"
#include "backend/h2d.h"

namespace tandem::cuda {

// It runs beside the operations of `queue`, and takes its staging buffers from `memory`.
std::unique_ptr<H2dLink> make_uplink(Backend& memory, const Queue& queue);

}  // namespace tandem::cuda
