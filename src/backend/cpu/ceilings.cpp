#include "backend/cpu/ceilings.h"

#include <cstring>

#include "base/clock.h"

namespace tandem::cpu {
namespace {

constexpr size_t kPieceBytes = size_t{4} << 20;
constexpr size_t kProbeBytesPerWorker = size_t{512} << 20;  // far more than its share of any cache
constexpr int kRuns = 5;

}  // namespace

RamProbe::RamProbe(const Context& context)
    : context_(context),
      pieces_(
          static_cast<int>(std::min(kProbeBytesPerWorker * context.pool.size(), available_ram() / 2) / kPieceBytes)),
      memory_(allocate_host(pieces_ * kPieceBytes)) {
  context.pool.parallel_for(pieces_, [&](int piece, int /*worker*/) {
    std::memset(memory_.get() + piece * kPieceBytes, piece % 255 + 1, kPieceBytes);
  });
}

double RamProbe::read_rate() const {
  double best = 0;
  for (const int streams : {1, 4, 8}) {
    const size_t length = kPieceBytes / streams - 59 * kLineBytes;  // so that streams start in different cache sets
    for (const size_t prefetch : {0, 2048}) {
      const double seconds = median_seconds(kRuns, [&] {
        context_.pool.parallel_for(pieces_, [&](int piece, int /*worker*/) {
          context_.kernels.read_memory(memory_.get() + piece * kPieceBytes, streams, length, length, prefetch);
        });
      });
      best = std::max(best, static_cast<double>(length) * streams * pieces_ / seconds);
    }
  }
  return best;
}

Ceilings measure_ceilings(const Context& context, Format format) {
  const FormatKernels& kernels = context.kernels.of(format, kTileTokens);
  const int bursts = 32 * context.pool.size();
  const double seconds = median_seconds(
      kRuns, [&] { context.pool.parallel_for(bursts, [&](int /*task*/, int /*worker*/) { kernels.burst(); }); });
  return {.memory_read = RamProbe(context).read_rate(), .matrix_flops = kernels.burst() * bursts / seconds};
}

}  // namespace tandem::cpu
