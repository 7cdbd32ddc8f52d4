#include "engine/bench.h"

#include <algorithm>
#include <future>
#include <numeric>
#include <random>

#include "backend/cpu/ceilings.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "engine/bench_checks.h"

namespace tandem {
namespace {

struct MachineRates {
  Ceilings cpu;
  std::optional<Ceilings> gpu;
  double both_pipes = 0;  // RAM reads by the CPU and uploads, at once
};

// Totals since the start, or over a stretch.
struct Usage {
  double seconds = 0;
  double cpu_expert_seconds = 0;
  double cpu_expert_bytes = 0;
  double gpu_expert_bytes = 0;

  Usage operator-(const Usage& earlier) const {
    return {seconds - earlier.seconds, cpu_expert_seconds - earlier.cpu_expert_seconds,
            cpu_expert_bytes - earlier.cpu_expert_bytes, gpu_expert_bytes - earlier.gpu_expert_bytes};
  }
};

// One timed prefill, or one run of decode steps.
struct Timing {
  Usage usage;
  int tokens = 0;
  int steps = 0;
  int draws = 0;
};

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

// The least time that the work could take: its reads, or its matrix arithmetic if that takes longer.
double floor_seconds(Instance& instance, const MachineRates& rates, const Timing& timing) {
  const Model& model = instance.model();
  const auto operations_of = [](const auto& matrix) { return 2.0 * matrix.rows * matrix.columns; };
  double dense_bytes = static_cast<double>(instance.parts().weights.bytes() - model.embedding().bytes());
  if (&model.head() == &model.embedding()) dense_bytes += static_cast<double>(model.head().bytes());
  double operations = operations_of(model.head()) * timing.draws;
  for (const Matrix& matrix : instance.parts().weights.matrices()) {
    if (&matrix != &model.head() && &matrix != &model.embedding()) operations += operations_of(matrix) * timing.tokens;
  }
  const ExpertStore& experts = instance.parts().experts;
  for (int index = 0; index < experts.layer_count(); ++index) {
    const ExpertLayer& layer = experts.layer(index);
    operations += 3 * operations_of(layer.experts[0].gate) * layer.picks * timing.tokens;
  }
  const Ceilings& device = rates.gpu ? *rates.gpu : rates.cpu;
  const double reads = (dense_bytes * timing.steps + timing.usage.gpu_expert_bytes) / device.memory_read +
                       timing.usage.cpu_expert_bytes / rates.both_pipes;
  return std::max(reads, operations / device.matrix_flops);
}

// One sequence of random tokens. They are fed rather than sampled, since random weights would fall into a loop.
class Workload {
 public:
  Workload(Instance& instance, int length, unsigned seed)
      : instance_(instance), tokens_(length + 1), pages_(ceil_div(length, kPageTokens)) {
    std::mt19937 random(seed);
    std::uniform_int_distribution<int32_t> any_token(0, instance.info().vocab_size - 1);
    std::ranges::generate(tokens_, [&] { return any_token(random); });
    std::iota(pages_.begin(), pages_.end(), 0);
  }

  // Feeds tokens [begin, end), `step_tokens` at a time, and scores the successor of each from `first_scored` on.
  Timing feed(int begin, int end, int step_tokens, int first_scored) {
    logprobs_.clear();
    const Usage before = usage();
    int steps = 0;
    for (int first = begin; first < end; first += step_tokens, ++steps) {
      const int count = std::min(step_tokens, end - first);
      Batch batch{{{std::span(tokens_).subspan(first, count), first, 0, pages_}}};
      for (int position = std::max(first, first_scored); position < first + count; ++position) {
        batch.draws.push_back({position - first, {.given_token = tokens_[position + 1]}});
      }
      for (const Sample& sample : instance_.run(batch)) {
        if (sample.chosen.token < 0) fail("the logits are not finite, so no time is reported; check the weights");
        logprobs_.push_back(sample.chosen.logprob);
      }
    }
    return {usage() - before, end - begin, steps, static_cast<int>(logprobs_.size())};
  }

  [[nodiscard]] const std::vector<float>& logprobs() const { return logprobs_; }

 private:
  Usage usage() {
    const uint64_t gpu_bytes = instance_.gpu() != nullptr ? instance_.gpu()->expert_bytes_used() : 0;
    return {monotonic_seconds(), instance_.dispatch().cpu_seconds(),
            static_cast<double>(instance_.cpu().expert_bytes_used()), static_cast<double>(gpu_bytes)};
  }

  Instance& instance_;
  std::vector<int32_t> tokens_;
  std::vector<int32_t> pages_;
  std::vector<float> logprobs_;
};

void print_ceilings(Instance& instance, const MachineRates& rates) {
  fmt::print("Ceilings\n  {}: RAM read {:.1f} GB/s, matrix rate {:.2f} TOP/s\n", instance.cpu().description(),
             rates.cpu.memory_read / 1e9, rates.cpu.matrix_flops / 1e12);
  if (!rates.gpu) return;
  fmt::print("  {}: memory read {:.0f} GB/s, matrix rate {:.0f} TFLOP/s\n", instance.gpu()->description(),
             rates.gpu->memory_read / 1e9, rates.gpu->matrix_flops / 1e12);
  fmt::print("  PCIe upload {:.1f} GB/s; RAM and PCIe at once {:.1f} GB/s\n", rates.gpu->upload / 1e9,
             rates.both_pipes / 1e9);
}

void print_row(Instance& instance, const MachineRates& rates, const std::string& name, std::vector<Timing> timings) {
  std::ranges::sort(timings, {}, [](const Timing& timing) { return timing.usage.seconds; });
  const Timing& timing = timings[timings.size() / 2];
  const Usage& usage = timing.usage;
  const double floor = floor_seconds(instance, rates, timing);
  fmt::print("{:<22}{:>10.1f}{:>12.1f}{:>9.0f}%", name, timing.tokens / usage.seconds, timing.tokens / floor,
             100 * floor / usage.seconds);
  if (usage.cpu_expert_bytes > 0) {
    const double rate = usage.cpu_expert_bytes / usage.cpu_expert_seconds;
    fmt::print("   {:.0f}% of the time, {:.1f} GB/s, {:.0f}% of the RAM ceiling",
               100 * usage.cpu_expert_seconds / usage.seconds, rate / 1e9, 100 * rate / rates.cpu.memory_read);
  }
  fmt::print("\n");
}

}  // namespace

void run_bench(const EngineOptions& engine, const BenchOptions& bench) {
  const int prompt = bench.prompt_tokens;
  const int length = prompt + bench.decode_tokens;
  EngineOptions options = engine;
  if (!options.max_total_tokens) options.max_total_tokens = length;
  Instance instance(options);
  if (length > instance.plan().context_length) {
    fail("the benchmark's {} tokens exceed the context length of {}; lower --prompt-tokens", length,
         instance.plan().context_length);
  }
  const int step_tokens = instance.limits().tokens;

  // The checks are also the warm-up.
  const std::optional<double> expert_error = check_cpu_experts(instance);
  Workload checked(instance, length, 0);
  checked.feed(0, length, step_tokens, prompt);
  const std::vector<float> prefilled = checked.logprobs();
  checked.feed(0, prompt, step_tokens, prompt);
  checked.feed(prompt, length, 1, prompt);
  const double difference = check_decode_against_prefill(checked.logprobs(), prefilled);

  const MachineRates rates = measure_machine(instance);
  std::vector<Timing> prefills;
  std::vector<Timing> decodes;
  for (int repeat = 1; repeat <= bench.repeats; ++repeat) {
    Workload workload(instance, length, repeat);
    prefills.push_back(workload.feed(0, prompt, step_tokens, prompt - 1));
    decodes.push_back(workload.feed(prompt, length, 1, prompt));
  }

  const MemoryPlan& plan = instance.plan();
  fmt::print("{}, {} weights; experts: {} on the GPU, {} in RAM\n", instance.info().architecture,
             options.dummy_weights ? "random" : "the checkpoint's", log::bytes(plan.gpu_expert_bytes),
             log::bytes(plan.ram_expert_bytes));
  fmt::print("Routing: uniform (random tokens are fed). Medians of {} runs.\n", bench.repeats);
  fmt::print("Checked: decode is within {:.4f} of prefill in median log-probability", difference);
  if (expert_error) fmt::print("; CPU experts are within {:.2f}% of the reference", 100 * *expert_error);
  fmt::print("\n\n");
  print_ceilings(instance, rates);
  fmt::print("\n{:<22}{:>10}{:>12}{:>10}   {}\n", "", "tokens/s", "at floor", "of floor", "CPU experts");
  print_row(instance, rates, fmt::format("Prefill {}", prompt), prefills);
  print_row(instance, rates, fmt::format("Decode {} after {}", bench.decode_tokens, prompt), decodes);
}

}  // namespace tandem
