#include "tools/doctor/diagnosis.h"

#include <algorithm>

#include "backend/pinning.h"
#include "base/log.h"
#include "base/numa.h"

namespace tandem {
namespace {

std::string cuda_version(int number) { return fmt::format("{}.{}", number / 1000, number % 1000 / 10); }

Finding judge_driver(const MachineFacts& facts) {
  const GpuFacts& cuda = facts.cuda;
  const auto missing = [&](const char* text, const char* remedy) {
    if (facts.nvidia_card)
      return Finding{Finding::kFailure, "driver", fmt::format("There is an NVIDIA GPU, but {}", text), remedy};
    return Finding{Finding::kWarning, "driver", fmt::format("No NVIDIA GPU was found, and {}", text),
                   "Tandem serves on the CPU alone. In a container, pass --gpus all to use the host's GPUs"};
  };
  if (cuda.built_with == 0)
    return missing("this build has no CUDA", "Install CUDA 12 or 13, or run scripts/setup.sh --cuda, and build again");
  if (cuda.driver == 0)
    return missing("no driver is loaded",
                   "Install NVIDIA's driver until nvidia-smi works. In a container, pass --gpus all");
  const std::string versions = fmt::format("The driver runs CUDA {}, and this build uses {}", cuda_version(cuda.driver),
                                           cuda_version(cuda.built_with));
  if (cuda.driver / 1000 < cuda.built_with / 1000) {
    return {Finding::kFailure, "driver", versions,
            fmt::format("Update the driver to {} or later, or build with an older toolkit, from CUDA 12 on",
                        cuda.built_with >= 13000 ? 580 : 525)};
  }
  if (cuda.gpus.empty()) {
    return {Finding::kFailure, "driver", fmt::format("The driver offers no GPU ({})", cuda.failure),
            "Check CUDA_VISIBLE_DEVICES and nvidia-smi. After an update of the driver, restart the machine"};
  }
  return {Finding::kGood, "driver", versions};
}

Finding judge_gpu(const GpuFacts& cuda, size_t index) {
  const GpuFact& gpu = cuda.gpus[index];
  const auto [major, minor] = gpu.capability;
  const std::string name = fmt::format("GPU {}, {}, of compute capability {}.{}", index, gpu.name, major, minor);
  if (!gpu.name.empty() && major < 8)
    return {Finding::kFailure, "gpu", name + ", is older than 8.0",
            "Hide it with CUDA_VISIBLE_DEVICES, or pass --device cpu"};
  const std::string rebuild = fmt::format("Build again, in an empty folder, with CUDAARCHS={}{}", major, minor);
  if (!gpu.compiled_for) return {Finding::kFailure, "gpu", name + ", cannot run this build: " + gpu.failure, rebuild};
  const std::string memory =
      fmt::format("{}, has {} free of {}", name, log::bytes(gpu.free_bytes), log::bytes(gpu.total_bytes));
  if (gpu.free_bytes < gpu.total_bytes / 10 * 8)
    return {Finding::kWarning, "gpu", memory,
            "Stop the programs that nvidia-smi lists: what they hold would cache experts"};
  const GpuKernels kernels = choose_gpu_kernels(gpu.capability, *gpu.compiled_for, false);
  if (kernels.overlap_launches != choose_gpu_kernels(gpu.capability, gpu.capability, false).overlap_launches)
    return {Finding::kWarning, "gpu", name + ", gets only the portable kernels from this build", rebuild};
  if (kernels.overlap_launches && !graphs_allow_overlap(cuda.built_with, cuda.driver)) {
    return {Finding::kWarning, "gpu", name + ", gets only the portable kernels before CUDA 12.3",
            "Use driver 545 or later, and build with CUDA 12.3 or later"};
  }
  return {Finding::kGood, "gpu", fmt::format("{}, and runs the {} kernels", memory, kernels.name())};
}

void judge_gpus(const MachineFacts& facts, std::vector<Finding>& findings) {
  findings.push_back(judge_driver(facts));
  for (size_t index = 0; index < facts.cuda.gpus.size(); ++index) {
    findings.push_back(judge_gpu(facts.cuda, index));
    if (index >= facts.links.size() || facts.links[index].lanes >= facts.links[index].most_lanes) continue;
    findings.push_back({Finding::kWarning, "pcie",
                        fmt::format("GPU {} has {} of its {} PCIe lanes", index, facts.links[index].lanes,
                                    facts.links[index].most_lanes),
                        "Move it to a slot with all of them: long prompts are as fast as this link"});
  }
  if (facts.cuda.nccl_obstacle) {
    findings.push_back({Finding::kWarning, "nccl",
                        "The GPUs must add up their parts through RAM: " + *facts.cuda.nccl_obstacle,
                        "Install NCCL 2.14 or later, and put libnccl.so.2 on LD_LIBRARY_PATH"});
  }
}

Finding judge_instructions(const MachineFacts& facts) {
  if (facts.cpu_kernels == "reference") {
    return {Finding::kFailure, "instructions", "The processor has no AVX2, so only the slow reference kernels run",
            "In a virtual machine, pass the host's processor type through"};
  }
  if (facts.processor_has_amx && facts.cpu_kernels != "amx") {
    return {Finding::kWarning, "instructions",
            "The processor has AMX, but the system withholds it, which slows prefill",
            "Use Linux 5.16 or later, and a sandbox that allows arch_prctl"};
  }
  return {Finding::kGood, "instructions", fmt::format("The {} kernels run", facts.cpu_kernels)};
}

Finding judge_processors(const MachineFacts& facts) {
  const int usable = std::min<int>(facts.usable.processors.size(), facts.usable.quota.value_or(INT32_MAX));
  if (usable >= facts.online_processors)
    return {Finding::kGood, "processors", fmt::format("All {} processors are usable", usable)};
  return {Finding::kWarning, "processors",
          fmt::format("Only {} of {} processors are usable", usable, facts.online_processors),
          usable == facts.usable.quota ? "Raise the container's CPU quota (docker's --cpus)"
                                       : "Widen the CPU set (taskset, numactl, or docker's --cpuset-cpus)"};
}

Finding judge_numa(const MachineFacts& facts) {
  const int nodes = static_cast<int>(facts.usable.nodes().size());
  if (facts.misplaced_share > kTolerableMisplacedShare) {
    return {
        Finding::kWarning, "numa",
        fmt::format("{:.0f}% of trial pages landed on another node than their workers'", 100 * *facts.misplaced_share),
        placement_remedy(facts.may_bind_memory)};
  }
  if (!facts.misplaced_share && !facts.may_bind_memory) {
    return {Finding::kWarning, "numa", "The system does not say on which node pages land", placement_remedy(false)};
  }
  if (facts.sockets > facts.online_nodes) {
    return {Finding::kWarning, "numa",
            fmt::format("{} sockets show as {} NUMA node(s), so workers read distant RAM", facts.sockets,
                        facts.online_nodes),
            "Turn node interleaving off in the firmware, or give the virtual machine the host's nodes"};
  }
  if (nodes < facts.online_nodes) {
    return {Finding::kWarning, "numa", fmt::format("Only {} of {} NUMA nodes are usable", nodes, facts.online_nodes),
            "Start without numactl, or widen the CPU set: every node adds its RAM's bandwidth"};
  }
  if (nodes > 1 && facts.numa_balancing) {
    return {Finding::kWarning, "numa", "The kernel scans memory to move it between nodes, which interrupts workers",
            "Run: sysctl kernel.numa_balancing=0"};
  }
  const char* how =
      nodes > 1 && !facts.may_bind_memory ? ". The system refuses mbind, but placing by first touch works" : "";
  return {Finding::kGood, "numa", fmt::format("Experts are sliced over {} NUMA node(s){}", nodes, how)};
}

Finding judge_ram(const MachineFacts& facts) {
  const std::string text =
      fmt::format("{} of {} is free", log::bytes(facts.available_ram), log::bytes(facts.total_ram));
  if (facts.container_ram_left && *facts.container_ram_left <= facts.available_ram) {
    return {Finding::kWarning, "container", text + ", as a container's limit allows no more",
            "If `tandem plan` wants more, raise that limit (docker's --memory)"};
  }
  if (facts.available_ram < facts.total_ram / 2)
    return {Finding::kWarning, "ram", text, "Stop what holds the rest, and look in /dev/shm and at vm.nr_hugepages"};
  return {Finding::kGood, "ram", text};
}

Finding judge_huge_pages(const MachineFacts& facts) {
  if (facts.huge_pages == "always" || facts.huge_pages == "madvise")
    return {Finding::kGood, "huge pages", "Transparent huge pages are set to " + facts.huge_pages};
  return {Finding::kWarning, "huge pages", "Transparent huge pages are off, which slows loading and reading experts",
          "As root, run: echo madvise > /sys/kernel/mm/transparent_hugepage/enabled"};
}

Finding judge_locked_memory(const MachineFacts& facts) {
  if (facts.pinning_cap) {
    return {Finding::kWarning, "locked memory",
            fmt::format("Only {} could be pinned, so most experts would reach the GPU through a slower staging buffer",
                        log::bytes(*facts.pinning_cap)),
            pinning_remedy(facts.wsl)};
  }
  if (facts.wsl && !facts.cuda.gpus.empty()) {
    return {Finding::kWarning, "locked memory",
            "A large model's experts may not all be pinned, which `serve` then says", pinning_remedy(facts.wsl)};
  }
  if (!facts.locked_memory_limit) return {Finding::kGood, "locked memory", "There is no limit"};
  const std::string text = "The limit is " + log::bytes(*facts.locked_memory_limit);
  if (facts.cuda.gpus.empty() || *facts.locked_memory_limit >= facts.available_ram)
    return {Finding::kGood, "locked memory", text + ", which is enough here"};
  return {Finding::kWarning, "locked memory",
          text + ", and some systems count the experts that the GPU reads against it",
          "If `serve` says that it cannot pin them, run ulimit -l unlimited (docker's --ulimit memlock=-1)"};
}

void judge_limits(const MachineFacts& facts, std::vector<Finding>& findings) {
  if (facts.address_space_limit) {
    findings.push_back({Finding::kWarning, "address space",
                        "It is limited to " + log::bytes(*facts.address_space_limit), "Run: ulimit -v unlimited"});
  }
  if (facts.strict_overcommit) {
    findings.push_back({Finding::kWarning, "overcommit", "The kernel may refuse RAM that is free",
                        "Run: sysctl vm.overcommit_memory=0"});
  }
  if (facts.http_obstacle)
    findings.push_back({Finding::kWarning, "downloads", "Models cannot be downloaded", *facts.http_obstacle});
}

void judge_rates(const MachineFacts& facts, std::vector<Finding>& findings) {
  if (!facts.rates) {
    findings.push_back({Finding::kFailure, "bandwidth", "It could not be measured", facts.rates_failure});
    return;
  }
  const MachineRates& rates = *facts.rates;
  const auto cores = std::min<int64_t>(std::ranges::count(facts.usable.processors, true, &Processor::first_of_core),
                                       facts.usable.quota.value_or(INT32_MAX));
  const std::string ram = fmt::format("RAM is read at {:.0f} GB/s, by {} core(s)", rates.cpu.memory_read / 1e9, cores);
  // Under half of what fully populated machines give.
  if (rates.cpu.memory_read < 1.5e9 * static_cast<double>(std::min<int64_t>(cores, 64))) {
    findings.push_back(
        {Finding::kWarning, "ram bandwidth", ram + ", and decoding waits for that",
         "See with `dmidecode -t memory` that every channel has a module, and that nothing else is busy"});
  } else {
    findings.push_back({Finding::kGood, "ram bandwidth", ram});
  }
  if (!rates.gpu) return;
  const std::string gpu = fmt::format("GPU 0 reads its memory at {:.0f} GB/s, and RAM over PCIe at {:.1f} GB/s",
                                      rates.gpu->memory_read / 1e9, rates.gpu->upload / 1e9);
  // 16 lanes of PCIe 4 give about 25.
  if (rates.gpu->upload < 18e9) {
    findings.push_back(
        {Finding::kWarning, "gpu bandwidth", gpu,
         "Use a slot with 16 lanes of PCIe 4 or 5, and no riser: long prompts are as fast as this link"});
  } else {
    findings.push_back({Finding::kGood, "gpu bandwidth", gpu});
  }
}

}  // namespace

std::vector<Finding> diagnose(const MachineFacts& facts) {
  std::vector<Finding> findings;
  judge_gpus(facts, findings);
  for (const auto judge :
       {judge_instructions, judge_processors, judge_numa, judge_ram, judge_huge_pages, judge_locked_memory})
    findings.push_back(judge(facts));
  judge_limits(facts, findings);
  judge_rates(facts, findings);
  return findings;
}

}  // namespace tandem
