#include "tools/plan/machine_figures.h"

#include <fmt/core.h>

#include <algorithm>

#include "backend/gpu_facts.h"
#include "engine/engine.h"
#include "engine/startup/rates.h"

namespace tandem {
namespace {

constexpr double kDriverBytes = 0.6e9;  // of a GPU's memory, once a program has opened it
constexpr double kAssumedWorkerRead = 10e9;

Figure given_or(std::optional<double> given, double assumed) {
  return given ? Figure{*given, Figure::kGiven} : Figure{assumed, Figure::kAssumed};
}

double assumed_worker_operations(std::string_view kernels) {
  if (kernels == "amx") return 250e9;
  if (kernels.starts_with("avx512")) return 120e9;
  return kernels == "avx2" ? 50e9 : 2e9;
}

void describe_cpu(const MachineDescription& description, const EngineOptions& options, const Shapes& shapes,
                  MachineFigures& figures) {
  const int sockets = description.sockets.value_or(1);
  const int cores = description.cores.value_or(sockets);
  figures.processors = synthetic_machine(fmt::format("pack:{} [numa] core:{} pu:2", sockets, cores / sockets).c_str());
  figures.cpu_kernels = options.cpu_isa == "auto" ? "avx512" : options.cpu_isa;
  figures.ram_read = given_or(description.ram_read, std::min(7e9 * cores, 200e9 * sockets));
  for (const auto& [format, shape] : shapes)
    figures.worker[format] = {kAssumedWorkerRead, assumed_worker_operations(figures.cpu_kernels)};
}

void measure_cpu(Hardware& hardware, const MachineRates& rates, const Shapes& shapes, MachineFigures& figures) {
  ThreadPool& pool = hardware.stations().front().pool;
  int workers = 0;
  for (const Station& station : hardware.stations()) workers += station.pool.size();
  figures.cpu_kernels = hardware.cpu_kernels().name;
  figures.ram_read = {rates.cpu.memory_read};
  // One core cannot draw all of the RAM's bandwidth, however fast its kernels are.
  const double most_read = std::max(kAssumedWorkerRead, rates.cpu.memory_read / workers);
  for (const auto& [format, shape] : shapes) {
    const cpu::ProductRates products = cpu::measure_products({pool, hardware.cpu_kernels()}, shape);
    figures.worker[format] = {std::min(products.bytes / pool.size(), most_read), products.operations / pool.size()};
  }
}

// `together` is of all ranks, and `on_hand` was read before the probes took any memory.
GpuFigures measured_gpu(Hardware& hardware, std::span<const MemoryOnHand> on_hand, const Ceilings& together) {
  const auto ranks = static_cast<double>(on_hand.size());
  GpuFigures gpu{.description = hardware.stations().front().gpu->description(),
                 .count = visible_gpus(),
                 .memory = {static_cast<double>(on_hand.front().gpu_total)},
                 .read = {together.memory_read / ranks},
                 .upload = {together.upload / ranks},
                 .operations = {together.matrix_flops / ranks}};
  for (const MemoryOnHand& own : on_hand) gpu.free_bytes.push_back(own.gpu_free.value_or(0));
  return gpu;
}

}  // namespace

GpuFigures describe_gpu(const MachineDescription& description, const EngineOptions& options) {
  const ComputeCapability capability = description.capability.value_or(ComputeCapability{8, 0});
  const double memory = description.gpu_memory.value_or(0);
  const GpuKernels kernels = choose_gpu_kernels(capability, capability, options.portable_kernels);
  return {.description = fmt::format("described GPU (compute capability {}.{}{}, {} kernels)", capability.major,
                                     capability.minor, description.capability ? "" : " assumed", kernels.name()),
          .count = options.ranks,
          .memory = {memory, Figure::kGiven},
          .free_bytes = {static_cast<size_t>(std::max(memory - kDriverBytes, 0.0))},
          .read = given_or(description.gpu_read, 900e9),
          .upload = given_or(description.upload, 25e9),
          .operations = given_or(description.gpu_operations, 150e12)};
}

MachineFigures survey_machine(const MachineDescription& description, const EngineOptions& options,
                              const Shapes& shapes) {
  MachineFigures figures{
      .processors = usable_machine(),
      .ram = description.ram ? Figure{*description.ram, Figure::kGiven} : Figure{static_cast<double>(available_ram())}};
  if (description.gpu_memory && options.device != DeviceChoice::kCpu) figures.gpu = describe_gpu(description, options);
  const bool gpu_here = !description.gpu_memory && will_use_gpu(options);

  if (gpu_here || !description.cores) {
    // With every core, so that the plan can say what more threads would give.
    EngineOptions here{.device = gpu_here ? DeviceChoice::kCuda : DeviceChoice::kCpu,
                       .ranks = gpu_here ? options.ranks : 1,
                       .transport = options.transport,
                       .share_one_gpu = options.share_one_gpu,
                       .portable_kernels = options.portable_kernels};
    if (!description.cores) {
      here.cpu_isa = options.cpu_isa;
      here.numa_nodes = options.numa_nodes;
    }
    Hardware hardware(here);
    hardware.connect(here);
    const std::vector<MemoryOnHand> on_hand = hardware.memory_on_hand();
    const MachineRates rates = measure_bare_machine(hardware, Format::kBf16);
    measure_cpu(hardware, rates, shapes, figures);
    figures.both_pipes = rates.both_pipes;
    if (rates.gpu) figures.gpu = measured_gpu(hardware, on_hand, *rates.gpu);
  }
  if (description.cores) describe_cpu(description, options, shapes, figures);
  if (description.ram_read) figures.ram_read = {*description.ram_read, Figure::kGiven};
  if (figures.ram_read.source != Figure::kMeasured) figures.both_pipes = figures.ram_read.value;
  if (options.disk_rate) figures.disk_read = {*options.disk_rate, Figure::kGiven};
  return figures;
}

}  // namespace tandem
