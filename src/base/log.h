#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

namespace tandem::log {

enum class Level : uint8_t { kDebug, kInfo, kWarning, kError };

void set_level(Level level);

// Writes one line to standard error. Control characters are escaped, so text from files and clients stays text.
void write(Level level, std::string_view message);

// "147.17 GB", "5.6 MB" or "812 bytes", in powers of ten.
std::string bytes(uint64_t count);

template <class... Args>
void debug(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::kDebug, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void info(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::kInfo, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void warning(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::kWarning, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void error(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::kError, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace tandem::log
