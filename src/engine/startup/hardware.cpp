#include "engine/startup/hardware.h"

#include <algorithm>

#include "backend/cpu/collectives.h"
#include "backend/cpu/cpu_backend.h"
#include "engine/engine.h"

namespace tandem {
namespace {

std::vector<int> first_processors(const std::vector<Workers>& by_rank) {
  std::vector<int> processors(by_rank.size());
  std::ranges::transform(by_rank, processors.begin(), [](const Workers& own) { return own[0].processors[0]; });
  return processors;
}

}  // namespace

Station::Station(Workers workers, const cpu::Kernels& kernels)
    : pool(std::move(workers)), cpu(make_cpu_backend(pool, kernels)) {}

Hardware::Hardware(const EngineOptions& options)
    : kernels_(cpu::choose_kernels(options.cpu_isa)),
      workers_(
          divide_workers(choose_workers(usable_machine(), options.threads, options.numa_nodes), rank_count(options))),
      ranks_on_each_gpu_(options.share_one_gpu ? workers_.size() : 1),
      team_(first_processors(workers_), [this] {
        if (collectives_) collectives_->abort();
      }) {
  for (const Workers& own : workers_) stations_.emplace_back(own, kernels_);
}

void Hardware::connect(const EngineOptions& options) {
  const int ranks = static_cast<int>(stations_.size());
  if (!will_use_gpu(options)) {
    if (ranks > 1) collectives_ = make_cpu_collectives(ranks);
    return;
  }
  Devices devices = open_gpus({options.cuda_graphs, options.watchdog_seconds, options.portable_kernels},
                              {ranks, options.transport, options.share_one_gpu});
  collectives_ = std::move(devices.collectives);
  for (int rank = 0; rank < ranks; ++rank) stations_[rank].gpu = std::move(devices.backends[rank]);
}

std::vector<MemoryOnHand> Hardware::memory_on_hand() const {
  std::vector on_hand(stations_.size(), MemoryOnHand{.ram = available_ram()});
  for (size_t rank = 0; has_gpus() && rank < stations_.size(); ++rank) {
    on_hand[rank].gpu_free = stations_[rank].gpu->free_bytes() / ranks_on_each_gpu_;
    on_hand[rank].gpu_total = stations_[rank].gpu->total_bytes() / ranks_on_each_gpu_;
  }
  return on_hand;
}

std::optional<int> Hardware::straggler() const {
  const std::optional<int> rank = team_.straggler();
  return rank || !collectives_ ? rank : collectives_->straggler();
}

}  // namespace tandem
