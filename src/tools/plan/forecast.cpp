#include "tools/plan/forecast.h"

#include <algorithm>

#include "base/error.h"

namespace tandem {
namespace {

constexpr int kShortPrompt = 512;
constexpr int kOrdinaryPrompt = 4096;
constexpr int kLongPrompt = 32768;
constexpr int kOrdinaryAnswer = 512;

int ranks_on(const MachineFigures& machine, const EngineOptions& options) {
  return machine.gpu || options.device == DeviceChoice::kCpu ? options.ranks : 1;
}

std::vector<MemoryOnHand> memory_on_hand(const MachineFigures& machine, size_t ranks) {
  std::vector on_hand(ranks, MemoryOnHand{.ram = static_cast<size_t>(machine.ram.value)});
  for (size_t rank = 0; machine.gpu && rank < ranks; ++rank) {
    on_hand[rank].gpu_free = machine.gpu->free_bytes[std::min(rank, machine.gpu->free_bytes.size() - 1)];
    on_hand[rank].gpu_total = static_cast<size_t>(machine.gpu->memory.value);
  }
  return on_hand;
}

// Second threads of a core add nothing to its rates.
int busy_cores(const Machine& machine, const Workers& workers) {
  int cores = 0;
  for (const WorkerGroup& group : workers) {
    for (const int id : group.processors)
      cores += std::ranges::find(machine.processors, id, &Processor::id)->first_of_core ? 1 : 0;
  }
  return cores;
}

}  // namespace

Forecaster::Forecaster(const EngineOptions& options, const ModelSources& sources, const MachineFigures& machine)
    : options_(options),
      workers_(choose_workers(machine.processors, options.threads, options.numa_nodes)),
      model_(options, sources, divide_workers(workers_, ranks_on(machine, options))) {
  model_.weigh_draft_head(options, memory_on_hand(machine, model_.by_rank().size()));
}

Forecast Forecaster::on(const MachineFigures& machine) const {
  const std::vector<MemoryOnHand> on_hand = memory_on_hand(machine, model_.by_rank().size());
  const Demand demand = model_.demand(options_, on_hand);
  std::vector<MemoryPlan> plans;
  try {
    plans = plan_ranks(options_, demand.needs, on_hand);
  } catch (const Error& error) {
    return {.refusal = error.what()};
  }

  Forecast forecast{.plan = total_of(plans),
                    .memory = itemize_memory(demand.needs, plans, machine.gpu.has_value()),
                    .step_tokens = demand.limits.front().tokens};
  forecast.suits_agents =
      forecast.plan.context_length >= std::min({kAgentContext, options_.context_length.value_or(model_.max_positions()),
                                                options_.max_total_tokens.value_or(kAgentContext)});
  for (size_t rank = 0; rank < plans.size(); ++rank)
    model_.by_rank()[rank].parts->experts.add_bytes_by_node({plans[rank].gpu_only_experts, plans[rank].disk_experts},
                                                            forecast.expert_ram_by_node);
  const SpeedModel speed(model_, machine, forecast.plan, busy_cores(machine.processors, workers_));
  const bool locality = !options_.deterministic;
  forecast.uniform_decode = speed.decode(/*locality=*/false, kShortPrompt);
  forecast.decode = speed.decode(locality, kShortPrompt);
  for (const int wanted : {kShortPrompt, kOrdinaryPrompt, kLongPrompt}) {
    const int tokens = std::min(wanted, forecast.plan.context_length);
    if (forecast.prefills.empty() || forecast.prefills.back().tokens < tokens)
      forecast.prefills.push_back({tokens, speed.prefill_seconds(tokens, forecast.step_tokens)});
  }
  forecast.late_decode = speed.decode(locality, forecast.prefills.back().tokens);
  forecast.request_seconds = speed.prefill_seconds(kOrdinaryPrompt, forecast.step_tokens) +
                             kOrdinaryAnswer / forecast.decode.tokens_per_second;
  return forecast;
}

size_t Forecaster::expert_bytes() const {
  size_t bytes = 0;
  for_each_expert_layer(model_, [&](const ExpertStore& store, int layer) {
    bytes += store.layer(layer).experts.size() * store.expert_bytes(layer);
  });
  return bytes;
}

}  // namespace tandem
