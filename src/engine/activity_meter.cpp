#include "engine/activity_meter.h"

#include <utility>

#include "base/log.h"

namespace tandem {
namespace {

// The host never sees the picks of these layers.
double bytes_of_gpu_only_layers(const DeclaredModel& model, int tokens) {
  double bytes = 0;
  for (const RankModel& local : model.by_rank()) {
    const ExpertStore& store = local.parts->experts;
    for (int layer = 0; layer < store.model_layers() && !store.any_off_gpu(layer); ++layer)
      bytes += expected_experts(store.layer(layer), tokens) * static_cast<double>(store.expert_bytes(layer));
  }
  return bytes;
}

}  // namespace

void ActivityMeter::count_step(const Batch& batch, bool paused, double seconds, double seconds_before) {
  int tokens = 0;
  for (const Segment& segment : batch.segments) tokens += static_cast<int>(segment.tokens.size());
  const ExpertTotals now = instance_.expert_totals();
  const ExpertTotals before = std::exchange(before_, now);
  // It may have stopped part-way, and would then seem to beat the floor.
  if (batch.unwanted && batch.unwanted()) return;

  Books& books = batch.has_only_streams() ? decode_ : prefill_;
  books.work.seconds += seconds;
  if (!paused) {
    books.work.steps += 1;
    books.work.tokens += tokens;
    books.work.draws += std::ssize(batch.draws);
    books.work.expert_bytes += bytes_of_gpu_only_layers(instance_.model(), tokens);
    for (const Segment& segment : batch.segments)
      books.work.attention +=
          instance_.model().attention_work(segment.position, static_cast<int>(segment.tokens.size()));
  }
  books.work.expert_bytes += now.traffic.used_bytes - before.traffic.used_bytes;
  books.work.missed_bytes += now.traffic.missed_bytes - before.traffic.missed_bytes;
  books.work.disk_bytes += now.traffic.disk_bytes - before.traffic.disk_bytes;
  books.cpu_expert_seconds += now.traffic.cpu_seconds - before.traffic.cpu_seconds;
  books.cpu_bytes += now.cpu_bytes - before.cpu_bytes;
  books.guesses += now.traffic.guesses - before.traffic.guesses;
  books.right_guesses += now.traffic.right_guesses - before.traffic.right_guesses;
  books.between_seconds += seconds_before;
}

void ActivityMeter::measure_floor() {
  rates_ = measure_machine(instance_.hardware(), instance_.model().main_format(), Probe::kQuick);
  rates_->disk = instance_.disk_rate();
  log::info("For the live view's floor: RAM reads at {:.1f} GB/s", rates_->cpu.memory_read / 1e9);
}

StepTotals ActivityMeter::totals_of(const Books& books) const {
  return {.steps = books.work.steps,
          .tokens = books.work.tokens,
          .seconds = books.work.seconds,
          .cpu_expert_seconds = books.cpu_expert_seconds,
          .between_seconds = books.between_seconds,
          .expert_bytes = books.work.expert_bytes,
          .missed_bytes = books.work.missed_bytes,
          .cpu_bytes = books.cpu_bytes,
          .guesses = books.guesses,
          .right_guesses = books.right_guesses,
          .floor_seconds = rates_ ? std::optional(floor_.seconds(*rates_, books.work)) : std::nullopt};
}

Activity ActivityMeter::read() const {
  Rank& first = instance_.ranks().front();
  Activity activity{.cpu = first.cpu().description(),
                    .gpu = first.gpu() != nullptr ? std::optional(first.gpu()->description()) : std::nullopt,
                    .memory = instance_.memory(),
                    .decode = totals_of(decode_),
                    .prefill = totals_of(prefill_)};
  const ExpertStore& store = first.parts().experts;
  for (int index = 0; index < store.model_layers(); ++index) {
    LayerActivity& layer = activity.layers.emplace_back(LayerActivity{first.dispatch().pick_totals(index)});
    for (int expert = 0; expert < std::ssize(layer.picks); ++expert)
      layer.on_gpu.push_back(first.gpu() != nullptr && store.is_on_gpu({index, expert}));
  }
  return activity;
}

}  // namespace tandem
