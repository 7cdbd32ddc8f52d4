#include "backend/gpu_kernels.h"

#include <gtest/gtest.h>

#include "backend/gpu_facts.h"

namespace tandem {
namespace {

bool overlaps(ComputeCapability gpu) { return choose_gpu_kernels(gpu, gpu, false).overlap_launches; }

// NVIDIA's programming guide gives dependent launch from compute capability 9.0 on.
TEST(GpuKernels, GoByExactCapability) {
  for (const ComputeCapability gpu : {ComputeCapability{8, 0}, {8, 6}, {8, 9}}) EXPECT_FALSE(overlaps(gpu));
  for (const ComputeCapability gpu : {ComputeCapability{9, 0}, {10, 0}, {10, 3}, {12, 0}}) EXPECT_TRUE(overlaps(gpu));
}

TEST(GpuKernels, AnUnknownGpuGetsThePortableOnes) {
  for (const ComputeCapability gpu : {ComputeCapability{9, 1}, {12, 9}, {13, 0}}) EXPECT_FALSE(overlaps(gpu));
}

TEST(GpuKernels, SoDoOlderCodeAndTheSetting) {
  EXPECT_FALSE(choose_gpu_kernels({12, 0}, {8, 0}, false).overlap_launches);
  EXPECT_FALSE(choose_gpu_kernels({9, 0}, {9, 0}, true).overlap_launches);
}

TEST(GpuKernels, GraphsRecordDependentLaunchesFromCuda12Point3) {
  EXPECT_TRUE(graphs_allow_overlap(12030, 12030));
  EXPECT_TRUE(graphs_allow_overlap(13000, 13010));
  EXPECT_FALSE(graphs_allow_overlap(12020, 13000));
  EXPECT_FALSE(graphs_allow_overlap(12080, 12020));
}

}  // namespace
}  // namespace tandem
