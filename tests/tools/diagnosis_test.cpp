#include "tools/doctor/diagnosis.h"

#include <gtest/gtest.h>

#include <functional>

namespace tandem {
namespace {

constexpr size_t kGigabyte = 1'000'000'000;

MachineFacts sound_machine() {
  const GpuFact gpu{"RTX PRO 4500", {12, 0}, "", 32 * kGigabyte, 31 * kGigabyte, ComputeCapability{12, 0}};
  return {.cuda = {.built_with = 13000, .driver = 13010, .gpus = {gpu, gpu}},
          .nvidia_card = true,
          .links = {{16, 16}, {16, 16}},
          .cpu_kernels = "amx",
          .processor_has_amx = true,
          .usable = synthetic_machine("pack:2 [numa] core:32 pu:2"),
          .online_processors = 128,
          .online_nodes = 2,
          .sockets = 2,
          .total_ram = 1000 * kGigabyte,
          .available_ram = 980 * kGigabyte,
          .huge_pages = "madvise",
          .rates = MachineRates{{.memory_read = 450e9}, Ceilings{.memory_read = 850e9, .upload = 52e9}}};
}

struct Ailment {
  const char* check;
  Finding::Verdict verdict;
  const char* remedy;  // a part of it
  std::function<void(MachineFacts&)> cause;
};

TEST(Diagnosis, FindsNothingOnASoundMachine) {
  const std::vector<Finding> findings = diagnose(sound_machine());
  EXPECT_GT(findings.size(), 8U);
  for (const Finding& finding : findings) EXPECT_EQ(finding.verdict, Finding::kGood) << finding.text;
}

TEST(Diagnosis, NamesEachAilmentAloneWithItsRemedy) {
  using F = MachineFacts&;
  constexpr auto kFailure = Finding::kFailure;
  constexpr auto kWarning = Finding::kWarning;
  const std::vector<Ailment> ailments{
      {"driver", kFailure, "setup.sh --cuda", [](F f) { f.cuda = {}; }},
      {"driver", kFailure, "nvidia-smi", [](F f) { f.cuda = {.built_with = 13000}; }},
      {"driver", kWarning, "CPU alone", [](F f) { f.cuda = {.built_with = 13000}, f.nvidia_card = false; }},
      {"driver", kFailure, "580", [](F f) { f.cuda = {.built_with = 13000, .driver = 12080}; }},
      {"driver", kFailure, "CUDA_VISIBLE_DEVICES", [](F f) { f.cuda.gpus.clear(); }},
      {"gpu", kFailure, "--device cpu", [](F f) { f.cuda.gpus[1].capability = {7, 5}; }},
      {"gpu", kFailure, "CUDAARCHS=120", [](F f) { f.cuda.gpus[0].compiled_for.reset(); }},
      {"gpu", kWarning, "CUDAARCHS=120", [](F f) { f.cuda.gpus[0].compiled_for = {8, 0}; }},
      {"gpu", kWarning, "Stop the programs", [](F f) { f.cuda.gpus[0].free_bytes /= 2; }},
      {"gpu", kWarning, "12.3", [](F f) { f.cuda = {12080, 12020, "", {f.cuda.gpus[0]}}; }},
      {"gpu", kWarning, "12.3", [](F f) { f.cuda = {12010, 13000, "", {f.cuda.gpus[0]}}; }},
      {"pcie", kWarning, "slot", [](F f) { f.links[1].lanes = 4; }},
      {"nccl", kWarning, "libnccl", [](F f) { f.cuda.nccl_obstacle = "it is missing"; }},
      {"instructions", kFailure, "virtual machine", [](F f) { f.cpu_kernels = "reference"; }},
      {"instructions", kWarning, "5.16", [](F f) { f.cpu_kernels = "avx512"; }},
      {"processors", kWarning, "--cpus", [](F f) { f.usable.quota = 8; }},
      {"processors", kWarning, "--cpuset-cpus", [](F f) { f.usable.processors.pop_back(); }},
      {"numa", kWarning, "interleaving", [](F f) { f.sockets = 4; }},
      {"numa", kWarning, "numactl", [](F f) { f.online_nodes = 4; }},
      {"numa", kWarning, "numa_balancing=0", [](F f) { f.numa_balancing = true; }},
      {"numa", kWarning, "drop_caches", [](F f) { f.misplaced_share = 0.3; }},
      {"numa", kWarning, "SYS_NICE", [](F f) { f.misplaced_share = 0.5, f.may_bind_memory = false; }},
      {"numa", kWarning, "SYS_NICE", [](F f) { f.misplaced_share.reset(), f.may_bind_memory = false; }},
      {"container", kWarning, "--memory", [](F f) { f.container_ram_left = f.available_ram = 64 * kGigabyte; }},
      {"ram", kWarning, "/dev/shm", [](F f) { f.available_ram = 64 * kGigabyte; }},
      {"huge pages", kWarning, "madvise", [](F f) { f.huge_pages = "never"; }},
      {"locked memory", kWarning, "ulimit -l", [](F f) { f.locked_memory_limit = 65536; }},
      {"locked memory", kWarning, "memlock", [](F f) { f.pinning_cap = kGigabyte; }},
      {"locked memory", kWarning, "Windows", [](F f) { f.pinning_cap = kGigabyte, f.wsl = true; }},
      {"locked memory", kWarning, "Windows", [](F f) { f.locked_memory_limit = 65536, f.wsl = true; }},
      {"address space", kWarning, "ulimit -v", [](F f) { f.address_space_limit = kGigabyte; }},
      {"overcommit", kWarning, "overcommit_memory=0", [](F f) { f.strict_overcommit = true; }},
      {"downloads", kWarning, "libcurl", [](F f) { f.http_obstacle = "install libcurl"; }},
      {"ram bandwidth", kWarning, "channel", [](F f) { f.rates = MachineRates{{.memory_read = 70e9}}; }},
      {"gpu bandwidth", kWarning, "PCIe 4", [](F f) { f.rates = MachineRates{{450e9}, Ceilings{.upload = 6e9}}; }},
      {"bandwidth", kFailure, "why", [](F f) { f.rates.reset(), f.rates_failure = "why"; }},
  };
  for (const Ailment& ailment : ailments) {
    SCOPED_TRACE(std::string(ailment.check) + ": " + ailment.remedy);
    MachineFacts facts = sound_machine();
    ailment.cause(facts);
    std::vector<Finding> findings = diagnose(facts);
    std::erase_if(findings, [](const Finding& finding) { return finding.verdict == Finding::kGood; });
    ASSERT_EQ(findings.size(), 1U);
    EXPECT_STREQ(findings[0].check, ailment.check);
    EXPECT_EQ(findings[0].verdict, ailment.verdict);
    EXPECT_NE(findings[0].remedy.find(ailment.remedy), std::string::npos) << findings[0].remedy;
  }
}

}  // namespace
}  // namespace tandem
