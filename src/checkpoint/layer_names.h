#pragma once

#include <charconv>
#include <string_view>

namespace tandem {

// The N of a tensor whose name starts with "model.layers.N.", "layers.N." or "blk.N.". For any other it is -1.
inline int layer_of_tensor(std::string_view name) {
  int layer = -1;
  for (const std::string_view prefix : {"model.layers.", "layers.", "blk."}) {
    if (name.starts_with(prefix)) std::from_chars(name.data() + prefix.size(), name.data() + name.size(), layer);
  }
  return layer;
}

}  // namespace tandem
