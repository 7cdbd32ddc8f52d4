#pragma once

#include <cstdint>
#include <string_view>

#include "base/log.h"

// Each target defines this. It may throw only what the product turns into a clear refusal, and catches that itself.
void fuzz(std::string_view input);

// NOLINTNEXTLINE(readability-identifier-naming,misc-definitions-in-headers)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tandem::log::set_level(tandem::log::Level::kError);
  fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
