#pragma once

#include <charconv>
#include <string>
#include <string_view>
#include <utility>

namespace tandem {

// A model that also takes images nests its text model under "language_model". This is the name that the tensor would
// have in the text model alone.
inline std::string text_model_name(std::string_view name) {
  constexpr std::pair<std::string_view, std::string_view> kPrefixes[] = {
      {"language_model.model.blocks.", "model.layers."},  // as transformers 5.17 saves Kimi-K2.5
      {"language_model.", ""},
      {"model.language_model.", "model."}};
  for (const auto& [nested, alone] : kPrefixes) {
    if (name.starts_with(nested)) return std::string(alone).append(name.substr(nested.size()));
  }
  return std::string(name);
}

// The N of a tensor whose name starts with "model.layers.N.", "layers.N." or "blk.N.". For any other it is -1.
inline int layer_of_tensor(std::string_view name) {
  int layer = -1;
  for (const std::string_view prefix : {"model.layers.", "layers.", "blk."}) {
    if (name.starts_with(prefix)) std::from_chars(name.data() + prefix.size(), name.data() + name.size(), layer);
  }
  return layer;
}

}  // namespace tandem
