#include "backend/cpu/kernels.h"

#include "base/error.h"

namespace tandem::cpu {

bool processor_runs(const Kernels& kernels) {
  if (&kernels == &kAvx512Kernels) {
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512vnni");
  }
  if (&kernels == &kAvx2Kernels) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  }
  return true;
}

const Kernels& choose_kernels(std::string_view name) {
  for (const Kernels* kernels : {&kAvx512Kernels, &kAvx2Kernels, &kReferenceKernels}) {
    if (name != "auto" && name != kernels->name) continue;
    if (processor_runs(*kernels)) return *kernels;
    if (name != "auto") fail("this processor cannot run --cpu-isa {}; leave the flag out", name);
  }
  fail("--cpu-isa {} is unknown; use auto, avx512, avx2 or reference", name);
}

}  // namespace tandem::cpu
