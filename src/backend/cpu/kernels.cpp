#include "backend/cpu/kernels.h"

#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/error.h"

namespace tandem::cpu {
namespace {

bool runs_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

bool runs_avx512() {
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512vnni");
}

bool runs_avx512_bf16() {
  return runs_avx512() && __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512bf16");
}

// Linux lets a process use tiles only after it has asked.
bool runs_amx() {
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  constexpr unsigned kAmxBf16 = 1U << 22;
  unsigned unused = 0;
  unsigned features = 0;
  return runs_avx512_bf16() && __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 &&
         (features & kAmxBf16) != 0 && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

Kernels avx512_with(const char* name, const FormatTable& batch_formats, const QueryBlockKernels& query_block) {
  Kernels extended = kAvx512Kernels;
  extended.name = name;
  extended.batch_formats = &batch_formats;
  extended.query_block.score = query_block.score;
  extended.query_block.mix = query_block.mix;
  return extended;
}

}  // namespace

const Kernels& choose_kernels(std::string_view name) {
  static const Kernels amx = avx512_with("amx", kAmxFormats, kAmxQueryBlock);
  static const Kernels bf16 = avx512_with("avx512_bf16", kAvx512Bf16Formats, kAvx512Bf16QueryBlock);
  const std::pair<const Kernels*, bool (*)()> fastest_first[]{
      {&amx, runs_amx},
      {&bf16, runs_avx512_bf16},
      {&kAvx512Kernels, runs_avx512},
      {__builtin_cpu_is("intel") ? &kAvx2IntelKernels : &kAvx2Kernels, runs_avx2},
      {&kReferenceKernels, [] { return true; }}};
  for (const auto& [kernels, runs] : fastest_first) {
    if (name != "auto" && name != kernels->name) continue;
    if (runs()) return *kernels;
    if (name != "auto") fail("this processor cannot run --cpu-isa {}; leave the flag out", name);
  }
  fail("--cpu-isa {} is unknown; use auto, amx, avx512_bf16, avx512, avx2 or reference", name);
}

}  // namespace tandem::cpu
