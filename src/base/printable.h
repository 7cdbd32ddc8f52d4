#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>

namespace tandem {

// Spells out control characters, other than those in `kept`, so that text from files, clients and models cannot steer
// a terminal or forge a line.
inline std::string printable(std::string_view text, std::string_view kept = "") {
  std::string safe;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto code = static_cast<unsigned char>(text[i]);
    const auto next = static_cast<unsigned char>(i + 1 < text.size() ? text[i + 1] : 0);
    if (code == 0xc2 && next >= 0x80 && next < 0xa0) {  // U+0080 to U+009F
      safe += fmt::format("\\x{:02x}", next);
      ++i;
    } else if ((code < 0x20 || code == 0x7f) && kept.find(text[i]) == std::string_view::npos) {
      safe += fmt::format("\\x{:02x}", code);
    } else {
      safe += text[i];
    }
  }
  return safe;
}

}  // namespace tandem
