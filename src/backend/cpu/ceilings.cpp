#include "backend/cpu/ceilings.h"

#include <cstring>
#include <thread>

#include "backend/cpu/gemm.h"
#include "base/clock.h"

namespace tandem::cpu {
namespace {

constexpr size_t kPieceBytes = size_t{4} << 20;
constexpr int kRuns = 5;

// Far more than the caches hold. Other ranks probe at once, so each keeps to its processors' share of the spare RAM.
int probe_pieces(int workers, Probe probe) {
  const size_t wanted = size_t{probe == Probe::kQuick ? 192U : 512U} << 20;
  const size_t spare = available_ram() / 2 / std::max(std::thread::hardware_concurrency(), 1U);
  return static_cast<int>(std::max<size_t>(std::min(wanted, spare) * workers / kPieceBytes, 1));
}

}  // namespace

RamProbe::RamProbe(const Context& context, Probe probe)
    : context_(context),
      runs_(probe == Probe::kQuick ? 1 : kRuns),
      pieces_(probe_pieces(context.pool.size(), probe)),
      memory_(allocate_host(pieces_ * kPieceBytes)) {
  context.pool.parallel_for(pieces_, [&](int piece, int /*worker*/) {
    std::memset(memory_.get() + piece * kPieceBytes, piece % 255 + 1, kPieceBytes);
  });
}

double RamProbe::read_rate() const {
  double best = 0;
  for (const int runs : {1, 4, 8}) {
    const size_t length = kPieceBytes / runs - 59 * kLineBytes;  // so that runs start in different cache sets
    for (const size_t prefetch : {0, 2048}) {
      const double seconds = median_seconds(runs_, [&] {
        context_.pool.parallel_for(pieces_, [&](int piece, int /*worker*/) {
          context_.kernels.read_memory(memory_.get() + piece * kPieceBytes, runs, length, length, prefetch);
        });
      });
      best = std::max(best, static_cast<double>(length) * runs * pieces_ / seconds);
    }
  }
  return best;
}

Ceilings measure_ceilings(const Context& context, Format format, Probe probe) {
  const FormatKernels& kernels = context.kernels.of(format, kTileTokens);
  const int bursts = 32 * context.pool.size();
  const double seconds = median_seconds(
      kRuns, [&] { context.pool.parallel_for(bursts, [&](int /*task*/, int /*worker*/) { kernels.burst(); }); });
  return {.memory_read = RamProbe(context, probe).read_rate(), .matrix_flops = kernels.burst() * bursts / seconds};
}

// The weights are pages that were never written, which are all one page of zeros in the cache.
ProductRates measure_products(const Context& context, const Matrix& shape) {
  constexpr int kRowsPerWorker = 32 * kTileRows;
  Matrix matrix = shape;
  matrix.rows = kRowsPerWorker * context.pool.size();
  const Buffer weights = allocate_host(matrix.bytes());
  matrix.data = weights.get();
  std::vector<float> x(size_t{kTileTokens} * matrix.columns, 1);
  std::vector<float> out(size_t{kTileTokens} * matrix.rows);
  EncodedRows encoded;
  const auto seconds = [&](int tokens) {
    constexpr double kProbeSeconds = 0.1;  // long enough for sleeping cores to wake, and to reach their clock
    std::vector<double> times;
    for (const double end = monotonic_seconds() + kProbeSeconds; times.size() < kRuns || monotonic_seconds() < end;) {
      const double start = monotonic_seconds();
      linear(context, encoded, matrix, Rows{x.data(), tokens, matrix.columns, matrix.columns},
             {out.data(), tokens, matrix.rows, matrix.rows});
      times.push_back(monotonic_seconds() - start);
    }
    return median(times);
  };
  return {.bytes = static_cast<double>(matrix.bytes()) / seconds(1),
          .operations = 2.0 * matrix.rows * matrix.columns * kTileTokens / seconds(kTileTokens)};
}

}  // namespace tandem::cpu
