#include "advice/speed_model.h"

#include <algorithm>
#include <cmath>

namespace tandem {
namespace {

// The shares of each ceiling that the kernels reach.
constexpr double kOfGpuRead = 0.9;
constexpr double kOfGpuOperations = 0.2;
constexpr double kOfRamRead = 0.8;
constexpr double kOfStreaming = 0.85;
constexpr double kOfCpuKernels = 0.8;

constexpr double kLayerSeconds = 85e-6;  // of launches and hand-offs, on a GPU
constexpr double kSumSeconds = 20e-6;    // over ranks, twice a layer

// A quarter of the experts caught about 70% of a real model's picks. The limit keeps a tiny cache modest.
double cache_hit_share(double size) { return std::min(std::pow(size, 0.27), 10 * size); }

}  // namespace

void for_each_expert_layer(const DeclaredModel& model, const std::function<void(const ExpertStore&, int)>& visit) {
  for (const ModelShare& share : model.shares()) {
    for (int layer = 0; layer < share.parts->experts.layer_count(); ++layer) visit(share.parts->experts, layer);
  }
}

SpeedModel::SpeedModel(const DeclaredModel& model, const MachineFigures& machine, const MemoryPlan& plan, int threads)
    : model_(model),
      machine_(machine),
      floor_(model),
      ranks_(static_cast<double>(model.shares().size())),
      cpu_read_(std::min(kOfRamRead * machine.ram_read.value, kOfCpuKernels * machine.worker_bytes * threads)),
      cpu_operations_(kOfCpuKernels * machine.worker_operations * threads) {
  if (const auto experts = static_cast<double>(model.shares().front().parts->experts.gpu_order().size()); experts > 0) {
    gpu_only_share_ = plan.gpu_only_experts / experts;
    cached_share_ = plan.cache_slots / experts;
  }
}

double SpeedModel::expert_bytes(int tokens) const {
  double bytes = 0;
  for_each_expert_layer(model_, [&](const ExpertStore& store, int layer) {
    bytes += expected_experts(store.layer(layer), tokens) * static_cast<double>(store.expert_bytes(layer));
  });
  return bytes;
}

double SpeedModel::expert_operations() const {
  double operations = 0;
  for_each_expert_layer(model_, [&](const ExpertStore& store, int layer) {
    operations += 3 * operations_of(store.layer(layer).experts[0].gate) * store.layer(layer).picks;
  });
  return operations;
}

double SpeedModel::gpu_seconds(const GpuFigures& gpu, double bytes) const {
  return bytes / (kOfGpuRead * gpu.read.value * ranks_) +
         model_.layers() * (kLayerSeconds + (ranks_ > 1 ? 2 * kSumSeconds : 0));
}

DecodeSpeed SpeedModel::decode(bool locality) const {
  const double experts = expert_bytes(1);
  DecodeSpeed speed;
  if (const std::optional<GpuFigures>& gpu = machine_.gpu) {
    const double in_ram = 1 - gpu_only_share_;
    speed.hit_share =
        gpu_only_share_ +
        (locality && cached_share_ > 0 ? in_ram * cache_hit_share(cached_share_ / in_ram) : cached_share_);
    speed.device_seconds = gpu_seconds(*gpu, floor_.dense_bytes() + speed.hit_share * experts);
    speed.missed_seconds =
        (1 - speed.hit_share) * experts /
        std::min(kOfRamRead * machine_.both_pipes, cpu_read_ + kOfRamRead * gpu->upload.value * ranks_);
  } else {
    speed.device_seconds = floor_.dense_bytes() / cpu_read_;
    speed.missed_seconds = experts / cpu_read_;
  }
  speed.tokens_per_second = 1 / (speed.device_seconds + speed.missed_seconds);
  return speed;
}

double SpeedModel::step_seconds(int tokens) const {
  const double experts = expert_bytes(tokens);
  const double operations = floor_.token_operations() * tokens;
  const std::optional<GpuFigures>& gpu = machine_.gpu;
  if (!gpu) return std::max((floor_.dense_bytes() + experts) / cpu_read_, operations / cpu_operations_);

  const double missed = experts * (1 - gpu_only_share_ - cached_share_);
  const double on_gpu = std::max(gpu_seconds(*gpu, floor_.dense_bytes() + experts - missed),
                                 operations / (kOfGpuOperations * gpu->operations.value * ranks_));
  if (missed <= 0) return on_gpu;
  // The more tokens an expert has, the fewer experts the CPU gets through.
  const double by_cpu = std::min(cpu_read_, experts * cpu_operations_ / (expert_operations() * tokens));
  return std::max(on_gpu, missed / (kOfStreaming * std::min(by_cpu + gpu->upload.value * ranks_, machine_.both_pipes)));
}

double SpeedModel::prefill_seconds(int tokens, int step_tokens) const {
  const int whole_steps = tokens / step_tokens;
  const int rest = tokens % step_tokens;
  return whole_steps * step_seconds(step_tokens) + (rest > 0 ? step_seconds(rest) : 0);
}

}  // namespace tandem
