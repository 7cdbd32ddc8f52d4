#include "backend/gpu.h"
#include "base/error.h"

namespace tandem {
namespace {

constexpr const char* kNoCuda = "this build has no CUDA; install the CUDA toolkit and run ./run.sh again";

}  // namespace

std::optional<std::string> gpu_obstacle() { return kNoCuda; }

std::unique_ptr<Backend> make_gpu_backend(const GpuOptions& /*options*/) { throw Error(kNoCuda); }

}  // namespace tandem
