#pragma once

#include <cstddef>

namespace tandem {

struct ComputeCapability {
  int major = 0;
  int minor = 0;

  bool operator==(const ComputeCapability&) const = default;
};

// What a block can have on every GPU from compute capability 8.0 on. A launch that wants more fails on all of them.
inline constexpr size_t kPortableSharedBytes = size_t{99} << 10;

// The optional features that a GPU's kernels use. With none, they are the portable kernels, which every supported GPU
// runs.
struct GpuKernels {
  bool overlap_launches = false;  // each kernel starts while the one before it finishes

  [[nodiscard]] const char* name() const { return overlap_launches ? "overlapping" : "portable"; }
};

// `compiled_for` is the capability whose instructions the code that this GPU runs may use. A feature goes by exact
// capability, as a later GPU may drop it or change it.
constexpr GpuKernels choose_gpu_kernels(ComputeCapability gpu, ComputeCapability compiled_for, bool portable) {
  constexpr ComputeCapability kCanOverlap[] = {{9, 0}, {10, 0}, {10, 3}, {12, 0}};
  GpuKernels kernels;
  for (const ComputeCapability known : kCanOverlap) {
    if (gpu == known) kernels.overlap_launches = !portable && compiled_for.major >= 9;
  }
  return kernels;
}

}  // namespace tandem
