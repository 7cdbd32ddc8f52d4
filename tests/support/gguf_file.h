#pragma once

// Writes small GGUF files, after ggml's docs/gguf.md.

#include <cstdint>
#include <map>
#include <string>
#include <variant>
#include <vector>

namespace tandem::test {

struct GgufFile {
  std::map<std::string, std::variant<double, std::string>> metadata;
  std::map<std::string, std::vector<float>> tensors;  // each of one dimension

  [[nodiscard]] std::string bytes() const {
    constexpr size_t kAlignment = 32;
    std::string header = "GGUF";
    std::string data;
    const auto put = [&](auto number) { header.append(reinterpret_cast<const char*>(&number), sizeof number); };
    const auto put_text = [&](const std::string& text) {
      put(uint64_t{text.size()});
      header += text;
    };
    const auto pad = [](std::string& text) { text.resize((text.size() + kAlignment - 1) / kAlignment * kAlignment); };
    put(uint32_t{3});
    put(uint64_t{tensors.size()});
    put(uint64_t{metadata.size()});
    for (const auto& [key, value] : metadata) {
      put_text(key);
      if (const auto* text = std::get_if<std::string>(&value)) {
        put(uint32_t{8});
        put_text(*text);
      } else {
        put(uint32_t{12});
        put(std::get<double>(value));
      }
    }
    for (const auto& [name, values] : tensors) {
      put_text(name);
      put(uint32_t{1});
      put(uint64_t{values.size()});
      put(uint32_t{0});
      put(uint64_t{data.size()});
      data.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
      pad(data);
    }
    pad(header);
    return header + data;
  }
};

}  // namespace tandem::test
