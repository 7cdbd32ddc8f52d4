#include "engine/startup/rates.h"

#include <algorithm>
#include <future>
#include <mutex>

#include "backend/cpu/ceilings.h"
#include "backend/pinning.h"
#include "base/clock.h"

namespace tandem {
namespace {

// A failure that left a rank's job would abort the collectives, which a running server still needs.
void probe_ranks(Hardware& hardware, const std::function<void(int rank)>& probe) {
  std::vector<std::exception_ptr> failures(hardware.stations().size());
  hardware.on_ranks([&](int rank) {
    try {
      probe(rank);
    } catch (...) {
      failures[rank] = std::current_exception();
    }
  });
  for (const std::exception_ptr& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
}

double upload_until(const std::stop_token& stop, Backend& gpu) {
  unpin_current_thread();
  const SharedBlock source = allocate_mapped_up_to(gpu, kPinnedPieceBytes);
  const Buffer destination = gpu.allocate(source.bytes);
  const double start = monotonic_seconds();
  double bytes = 0;
  for (; !stop.stop_requested(); bytes += static_cast<double>(source.bytes))
    gpu.run([&] { gpu.copy(destination.get(), source.memory.get(), source.bytes); });
  return bytes / (monotonic_seconds() - start);
}

double measure_both_pipes(Hardware& hardware, Probe probe) {
  std::vector<std::unique_ptr<cpu::RamProbe>> probes(hardware.stations().size());
  probe_ranks(hardware, [&](int rank) {
    probes[rank] =
        std::make_unique<cpu::RamProbe>(cpu::Context{hardware.stations()[rank].pool, hardware.cpu_kernels()}, probe);
  });
  std::stop_source stop;
  std::vector<std::future<double>> uploads;
  for (Station& station : hardware.stations())
    uploads.push_back(std::async(std::launch::async, upload_until, stop.get_token(), std::ref(*station.gpu)));
  std::atomic<double> total = 0;
  hardware.on_ranks([&](int rank) { total += probes[rank]->read_rate(); });
  stop.request_stop();
  for (auto& upload : uploads) total += upload.get();
  return total;
}

// Of all ranks at once, as they may draw on the same RAM.
Ceilings measure_together(Hardware& hardware, bool gpu, Format format, Probe probe) {
  std::mutex mutex;
  Ceilings total;
  probe_ranks(hardware, [&](int rank) {
    const Station& station = hardware.stations()[rank];
    const Ceilings own = (gpu ? station.gpu : station.cpu)->measure_ceilings(format, probe);
    const std::lock_guard lock(mutex);
    total = {total.memory_read + own.memory_read, total.matrix_flops + own.matrix_flops, total.upload + own.upload};
  });
  return total;
}

}  // namespace

MachineRates measure_machine(Hardware& hardware, Format format, Probe probe) {
  MachineRates rates;
  if (hardware.has_gpus()) {
    rates.gpu = measure_together(hardware, true, format, probe);
    rates.both_pipes = measure_both_pipes(hardware, probe);
  }
  hardware.pin_caller();
  rates.cpu = measure_together(hardware, false, format, probe);
  rates.both_pipes = std::max(rates.both_pipes, rates.cpu.memory_read);
  return rates;
}

MachineRates measure_bare_machine(Hardware& hardware, Format format) {
  for (const Station& station : hardware.stations()) station.device().reserve({.tokens = 1, .hidden = kBlockColumns});
  // On a thread of its own, as hardware that is opened later gets only the processors that some thread may use.
  return std::async(std::launch::async, [&] { return measure_machine(hardware, format, Probe::kThorough); }).get();
}

}  // namespace tandem
