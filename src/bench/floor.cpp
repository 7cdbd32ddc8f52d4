#include "bench/floor.h"

#include <algorithm>
#include <future>
#include <mutex>

#include "backend/cpu/ceilings.h"
#include "base/clock.h"

namespace tandem {
namespace {

double upload_until(const std::atomic<bool>& stop, Backend& gpu) {
  constexpr size_t kBytes = size_t{128} << 20;
  const Buffer source = gpu.allocate_shared(kBytes);
  const Buffer destination = gpu.allocate(kBytes);
  const double start = monotonic_seconds();
  double bytes = 0;
  for (; !stop; bytes += kBytes) gpu.run([&] { gpu.copy(destination.get(), source.get(), kBytes); });
  return bytes / (monotonic_seconds() - start);
}

double measure_both_pipes(Instance& instance) {
  std::vector<std::unique_ptr<cpu::RamProbe>> probes(instance.ranks().size());
  instance.on_ranks([&](Rank& rank, int index) {
    probes[index] = std::make_unique<cpu::RamProbe>(cpu::Context{rank.pool(), instance.cpu_kernels()});
  });
  std::atomic<bool> stop = false;
  std::vector<std::future<double>> uploads;
  for (Rank& rank : instance.ranks())
    uploads.push_back(std::async(std::launch::async, upload_until, std::cref(stop), std::ref(*rank.gpu())));
  std::atomic<double> total = 0;
  instance.on_ranks([&](Rank& /*rank*/, int index) { total += probes[index]->read_rate(); });
  stop = true;
  for (auto& upload : uploads) total += upload.get();
  return total;
}

// Of all ranks at once, as they may draw on the same RAM.
Ceilings measure_together(Instance& instance, bool gpu, Format format) {
  std::mutex mutex;
  Ceilings total;
  instance.on_ranks([&](Rank& rank, int /*index*/) {
    const Ceilings own = (gpu ? rank.device() : rank.cpu()).measure_ceilings(format);
    const std::lock_guard lock(mutex);
    total = {total.memory_read + own.memory_read, total.matrix_flops + own.matrix_flops, total.upload + own.upload};
  });
  return total;
}

}  // namespace

MachineRates measure_machine(Instance& instance) {
  Rank& first = instance.ranks().front();
  const std::set<Format> formats = first.parts().experts.formats();
  const Format format = formats.empty() ? first.model().vocabulary().head().format : *formats.rbegin();
  MachineRates rates;
  if (first.gpu() != nullptr) {
    rates.gpu = measure_together(instance, true, format);
    rates.both_pipes = measure_both_pipes(instance);
  }
  instance.pin_caller();
  rates.cpu = measure_together(instance, false, format);
  rates.both_pipes = std::max(rates.both_pipes, rates.cpu.memory_read);
  return rates;
}

double floor_seconds(Instance& instance, const MachineRates& rates, const Usage& usage) {
  const auto operations_of = [](const auto& matrix) { return 2.0 * matrix.rows * matrix.columns; };
  double dense_bytes = 0;
  double operations = 0;
  for (const Rank& rank : instance.ranks()) {
    const Vocabulary& vocabulary = rank.model().vocabulary();
    for (const Matrix& matrix : rank.parts().weights.matrices()) {
      const bool is_head = &matrix == &vocabulary.head();
      if (!is_head && &matrix == &vocabulary.embedding()) continue;
      dense_bytes += static_cast<double>(matrix.bytes());
      operations += operations_of(matrix) * (is_head ? usage.draws : usage.tokens);
    }
    const ExpertStore& experts = rank.parts().experts;
    for (int index = 0; index < experts.layer_count(); ++index) {
      const ExpertLayer& layer = experts.layer(index);
      operations += 3 * operations_of(layer.experts[0].gate) * layer.picks * usage.tokens;
    }
  }
  const Ceilings& device = rates.gpu ? *rates.gpu : rates.cpu;
  const double missed = usage.traffic.missed_bytes;
  const double hits = usage.gpu_expert_bytes + usage.cpu_expert_bytes - missed;
  const double reads = (dense_bytes * usage.steps + hits) / device.memory_read + missed / rates.both_pipes;
  return std::max(reads, operations / device.matrix_flops);
}

}  // namespace tandem
