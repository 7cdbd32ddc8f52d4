#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/cuda/launchers.h"
#include "backend/uplink.h"

namespace tandem::cuda {

// Beside the operations of `queue`.
std::unique_ptr<Uplink> make_uplink(Queue queue);

}  // namespace tandem::cuda
