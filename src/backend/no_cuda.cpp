#include "backend/gpu.h"
#include "base/error.h"

namespace tandem {
namespace {

constexpr const char* kNoCuda = "this build has no CUDA; install the CUDA toolkit and run ./run.sh again";

}  // namespace

void expect_several_ranks() {}

std::optional<std::string> gpu_obstacle() { return kNoCuda; }

Devices open_gpus(const GpuOptions& /*options*/, const GpuRanks& /*ranks*/) { throw Error(kNoCuda); }

}  // namespace tandem
