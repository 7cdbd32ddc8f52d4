#include "base/log.h"

#include <array>
#include <atomic>
#include <cstdio>
#include <ctime>

#include "base/printable.h"

namespace tandem::log {
namespace {

std::atomic<Level> threshold{Level::kInfo};

}  // namespace

void set_level(Level level) { threshold = level; }

void write(Level level, std::string_view message) {
  if (level < threshold) return;
  constexpr std::array kLabels{"debug: ", "", "warning: ", "error: "};
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::string line = fmt::format("[{:02}:{:02}:{:02}] {}", local.tm_hour, local.tm_min, local.tm_sec,
                                 kLabels[static_cast<size_t>(level)]);
  line += printable(message) + '\n';
  std::fwrite(line.data(), 1, line.size(), stderr);
}

std::string bytes(uint64_t count) {
  const auto value = static_cast<double>(count);
  if (value >= 1e9) return fmt::format("{:.2f} GB", value / 1e9);
  if (value >= 1e6) return fmt::format("{:.1f} MB", value / 1e6);
  return fmt::format("{} bytes", count);
}

}  // namespace tandem::log
