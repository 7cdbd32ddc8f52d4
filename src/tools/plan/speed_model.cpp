#include "tools/plan/speed_model.h"

#include <algorithm>
#include <cmath>

namespace tandem {
namespace {

// The shares of each ceiling that the kernels reach.
constexpr double kOfGpuRead = 0.9;
constexpr double kOfGpuOperations = 0.48;
constexpr double kOfGpuOperationsInAttention = 0.5;
constexpr double kOfGpuReadInAttention = 0.7;
constexpr double kOfRamRead = 0.8;
constexpr double kOfBothPipes = 0.85;
constexpr double kOfDiskRead = 0.8;
constexpr double kOfCpuOperations = 0.8;

constexpr double kLayerSeconds = 35e-6;    // of launches and hand-offs, on a GPU
constexpr double kGuessedSeconds = 40e-6;  // of a layer's misses, which guessed picks let overlap the GPU's work
constexpr double kSumSeconds = 20e-6;      // over ranks, twice a layer

// On a GPU, norms, routing and the like take as long for a token in a layer as reading this many bytes.
constexpr double kActivationBytes = 2.5e6;
constexpr int kTileTokens = 64;  // an expert with fewer takes the GPU as long

// A quarter of the experts caught about 70% of a real model's picks. The limit keeps a tiny cache modest.
double cache_hit_share(double size) { return std::min(std::pow(size, 0.27), 10 * size); }

}  // namespace

SpeedModel::SpeedModel(const DeclaredModel& model, const MachineFigures& machine, const MemoryPlan& plan, int threads)
    : model_(model), machine_(machine), ranks_(static_cast<double>(model.by_rank().size())), threads_(threads) {
  for (const RankModel& local : model.by_rank())
    for_each_product(local,
                     [&](const Matrix& matrix, bool is_lm_head) { add(is_lm_head ? lm_head_ : dense_, matrix, 1); });
  for_each_expert_layer(model, [&](const ExpertStore& store, int layer) {
    const ExpertSource& expert = store.layer(layer).experts[0];
    for (const MatrixSource* part : {&expert.gate, &expert.up, &expert.down})
      add(experts_, part->shape(), store.layer(layer).picks);
  });
  if (const auto experts = static_cast<double>(model.by_rank().front().parts->experts.gpu_order().size());
      experts > 0) {
    gpu_only_share_ = plan.gpu_only_experts / experts;
    cached_share_ = plan.cache_slots / experts;
    spare_share_ = plan.spare_slots / experts;
    disk_share_ = plan.disk_experts / experts;
  }
}

// Splitting a model may widen a few matrices to a format that was not measured.
const cpu::ProductRates& SpeedModel::worker_rates(Format format) const {
  const auto found = machine_.worker.find(format);
  return (found != machine_.worker.end() ? found : machine_.worker.begin())->second;
}

void SpeedModel::add(Load& load, const Matrix& matrix, int times) const {
  const cpu::ProductRates& worker = worker_rates(matrix.format);
  const double bytes = static_cast<double>(matrix.bytes()) * times;
  const double operations = operations_of(matrix) * times;
  load.bytes += bytes;
  load.operations += operations;
  load.read_seconds += bytes / (kOfRamRead * std::min(machine_.ram_read.value, worker.bytes * threads_));
  load.operation_seconds += operations / (kOfCpuOperations * worker.operations * threads_);
}

double SpeedModel::expert_spread(int tokens) const {
  const ExpertStore& store = model_.by_rank().front().parts->experts;
  return store.layer_count() > 0 ? expected_experts(store.layer(0), tokens) / store.layer(0).picks : 0;
}

double SpeedModel::gpu_seconds(const GpuFigures& gpu, double bytes) const {
  return bytes / (kOfGpuRead * gpu.read.value * ranks_) +
         model_.layers() * (kLayerSeconds + (ranks_ > 1 ? 2 * kSumSeconds : 0));
}

// The CPU's attention multiplies floats, as its kernel for BF16 weights does.
double SpeedModel::attention_seconds(int position, int tokens) const {
  const AttentionWork work = model_.attention_work(position, tokens);
  if (const std::optional<GpuFigures>& gpu = machine_.gpu) {
    return std::max(work.bytes / (kOfGpuReadInAttention * gpu->read.value),
                    work.operations / (kOfGpuOperationsInAttention * gpu->operations.value)) /
           ranks_;
  }
  return std::max(work.bytes / (kOfRamRead * machine_.ram_read.value),
                  work.operations / (kOfCpuOperations * worker_rates(Format::kBf16).operations * threads_));
}

DecodeSpeed SpeedModel::decode(bool locality, int context) const {
  DecodeSpeed speed{.device_seconds = dense_.read_seconds + lm_head_.read_seconds,
                    .missed_seconds = experts_.read_seconds};
  if (const std::optional<GpuFigures>& gpu = machine_.gpu) {
    const double cached = cached_share_ + spare_share_;
    speed.hit_share = locality && cached > 0 ? cache_hit_share(gpu_only_share_ + cached) : gpu_only_share_ + cached;
    speed.device_seconds = gpu_seconds(*gpu, dense_.bytes + lm_head_.bytes + speed.hit_share * experts_.bytes);
    const double by_cpu = experts_.bytes > 0 ? experts_.bytes / experts_.read_seconds : 0;
    speed.missed_seconds =
        (1 - speed.hit_share) * experts_.bytes /
        std::min(kOfBothPipes * machine_.both_pipes, by_cpu + kOfBothPipes * gpu->upload.value * ranks_);
    if (locality) speed.missed_seconds -= std::min(model_.layers() * kGuessedSeconds, speed.missed_seconds / 2);
  }
  speed.device_seconds += attention_seconds(context - 1, 1);
  const double from_disk = locality ? 1 - cache_hit_share(1 - disk_share_) : disk_share_;
  speed.disk_seconds = from_disk * experts_.bytes / (kOfDiskRead * machine_.disk_read.value);
  speed.tokens_per_second = 1 / (speed.device_seconds + speed.missed_seconds + speed.disk_seconds);
  return speed;
}

double SpeedModel::step_seconds(int position, int tokens) const {
  const double attention = attention_seconds(position, tokens);
  const double spread = expert_spread(tokens);
  const double all_on_cpu = std::max(spread * experts_.read_seconds, tokens * experts_.operation_seconds);
  const std::optional<GpuFigures>& gpu = machine_.gpu;
  if (!gpu)
    return std::max(dense_.read_seconds, tokens * dense_.operation_seconds) + lm_head_.read_seconds + all_on_cpu +
           attention;

  const double needed = spread * experts_.bytes;
  const double missed = needed * (1 - gpu_only_share_ - cached_share_);
  const double operation_rate = kOfGpuOperations * gpu->operations.value * ranks_;
  const double before_experts =
      attention +
      std::max(gpu_seconds(*gpu, dense_.bytes + lm_head_.bytes), tokens * dense_.operations / operation_rate) +
      tokens * kActivationBytes * model_.layers() / gpu->read.value;
  const double on_gpu = std::max(needed / (kOfGpuRead * gpu->read.value * ranks_),
                                 std::max<double>(tokens, spread * kTileTokens) * experts_.operations / operation_rate);
  if (missed <= 0) return before_experts + on_gpu;
  const double both = std::min(needed / all_on_cpu + gpu->upload.value * ranks_, machine_.both_pipes);
  // Until a layer's picks are known, the link can only fill the staging memory.
  const ExpertStore& store = model_.by_rank().front().parts->experts;
  const double staged =
      ranks_ * store.model_layers() * static_cast<double>(ExpertDispatch::staging_bytes(store.largest_expert_bytes()));
  const double early = std::min(staged, before_experts * gpu->upload.value * ranks_);
  return before_experts + std::max(on_gpu, (missed - early) / (kOfBothPipes * both));
}

double SpeedModel::prefill_seconds(int tokens, int step_tokens) const {
  double seconds = 0;
  for (int position = 0; position < tokens; position += step_tokens) {
    const int count = std::min(step_tokens, tokens - position);
    const double from_disk = expert_spread(count) * experts_.bytes * disk_share_;
    seconds += std::max(step_seconds(position, count), from_disk / (kOfDiskRead * machine_.disk_read.value));
  }
  return seconds;
}

}  // namespace tandem
