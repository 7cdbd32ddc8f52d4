#include "tools/bench/checks.h"

#include <algorithm>
#include <random>

#include "backend/cpu/cpu_backend.h"
#include "base/clock.h"
#include "base/error.h"

namespace tandem {

std::optional<double> check_cpu_experts(Instance& instance) {
  // Activations are rounded to 8 bits twice, by about 0.6% each time, and SwiGLU doubles the first error.
  constexpr double kTolerance = 0.04;
  Rank& rank = instance.ranks().front();
  const ExpertStore& store = rank.parts().experts;
  const int layer = store.layer_count() - 1;
  if (layer < 0 || !store.any_off_gpu(layer)) return std::nullopt;
  const ExpertTable table = store.ram_table(layer);
  const int hidden = table.shapes[0].down.rows;

  std::mt19937 random(1);
  std::vector<float> x(hidden);
  std::ranges::generate(x, [&] { return std::normal_distribution<float>()(random); });
  std::vector<Pick> picks;
  for (int expert = 0; expert < table.experts; ++expert) {
    if (store.residence({layer, expert}) == Residence::kRam) picks.push_back({expert, 1});
  }
  if (picks.empty()) return std::nullopt;
  picks.resize(table.picks, picks.back());
  const auto compute = [&](Backend& backend) {
    std::vector<float> out(hidden);
    backend.add_experts(table, {x.data(), 1, hidden, hidden}, picks.data(), {out.data(), 1, hidden, hidden});
    return out;
  };
  const std::vector<float> tuned = compute(rank.cpu());
  const std::vector<float> plain = compute(*make_cpu_backend(rank.pool(), cpu::kReferenceKernels));
  double error = 0;
  double size = 0;
  for (int i = 0; i < hidden; ++i) {
    error += std::pow(tuned[i] - plain[i], 2);
    size += std::pow(plain[i], 2);
  }
  const double relative = std::sqrt(error / size);
  if (!(relative < kTolerance)) {
    fail("the CPU's expert kernels are off by {:.1f}%, so no time is reported; please report this", 100 * relative);
  }
  return relative;
}

double check_decode_against_prefill(std::span<const float> decoded, std::span<const float> prefilled, int free_layers) {
  // Unrelated results differ by about 1. Rounding differs by about 0.01, but by up to 0.3 where it flips the routing
  // of a deep model.
  constexpr int kMostShallowLayers = 16;
  const double tolerance = free_layers > kMostShallowLayers ? 0.5 : 0.25;
  std::vector<double> differences(decoded.size());
  std::ranges::transform(decoded, prefilled, differences.begin(), [](float a, float b) { return std::abs(a - b); });
  const double difference = median(differences);
  if (!(difference < tolerance)) {
    fail("decode and prefill differ by {:.2f} in log-probability, so no time is reported; please report this",
         difference);
  }
  return difference;
}

}  // namespace tandem
