#include "backend/gpu.h"
#include "backend/gpu_facts.h"
#include "base/error.h"

namespace tandem {
namespace {

constexpr const char* kNoCuda = "this build has no CUDA; install the CUDA toolkit and build again";

}  // namespace

void expect_several_ranks() {}

std::optional<std::string> gpu_obstacle() { return kNoCuda; }

int visible_gpus() { return 0; }

GpuFacts gather_gpu_facts() { return {}; }

Devices open_gpus(const GpuOptions& /*options*/, const GpuRanks& /*ranks*/) { throw Error(kNoCuda); }

}  // namespace tandem
