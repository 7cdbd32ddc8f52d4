#include "bench/floor.h"

#include <algorithm>
#include <future>

#include "backend/cpu/ceilings.h"
#include "base/clock.h"

namespace tandem {
namespace {

double measure_both_pipes(Instance& instance, Backend& gpu) {
  constexpr size_t kBytes = size_t{128} << 20;
  const cpu::RamProbe probe({instance.pool(), instance.cpu_kernels()});
  const Buffer source = gpu.allocate_shared(kBytes);
  const Buffer destination = gpu.allocate(kBytes);
  std::atomic<bool> stop = false;
  auto uploads = std::async(std::launch::async, [&] {
    const double start = monotonic_seconds();
    double bytes = 0;
    for (; !stop; bytes += kBytes) gpu.run([&] { gpu.copy(destination.get(), source.get(), kBytes); });
    return bytes / (monotonic_seconds() - start);
  });
  const double reads = probe.read_rate();
  stop = true;
  return reads + uploads.get();
}

}  // namespace

MachineRates measure_machine(Instance& instance) {
  const std::set<Format> formats = instance.parts().experts.formats();
  const Format format = formats.empty() ? instance.model().head().format : *formats.rbegin();
  MachineRates rates;
  if (Backend* gpu = instance.gpu()) {
    rates.gpu = gpu->measure_ceilings(format);
    rates.both_pipes = measure_both_pipes(instance, *gpu);
  }
  instance.pool().pin_caller();
  rates.cpu = instance.cpu().measure_ceilings(format);
  rates.both_pipes = std::max(rates.both_pipes, rates.cpu.memory_read);
  return rates;
}

double floor_seconds(Instance& instance, const MachineRates& rates, const Usage& usage) {
  const Model& model = instance.model();
  const auto operations_of = [](const auto& matrix) { return 2.0 * matrix.rows * matrix.columns; };
  auto dense_bytes = static_cast<double>(model.head().bytes());
  double operations = operations_of(model.head()) * usage.draws;
  for (const Matrix& matrix : instance.parts().weights.matrices()) {
    if (&matrix == &model.head() || &matrix == &model.embedding()) continue;
    dense_bytes += static_cast<double>(matrix.bytes());
    operations += operations_of(matrix) * usage.tokens;
  }
  const ExpertStore& experts = instance.parts().experts;
  for (int index = 0; index < experts.layer_count(); ++index) {
    const ExpertLayer& layer = experts.layer(index);
    operations += 3 * operations_of(layer.experts[0].gate) * layer.picks * usage.tokens;
  }
  const Ceilings& device = rates.gpu ? *rates.gpu : rates.cpu;
  const double missed = usage.traffic.missed_bytes;
  const double hits = usage.gpu_expert_bytes + usage.cpu_expert_bytes - missed;
  const double reads = (dense_bytes * usage.steps + hits) / device.memory_read + missed / rates.both_pipes;
  return std::max(reads, operations / device.matrix_flops);
}

}  // namespace tandem
