#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tandem {

// What llama.cpp's converter may call a published tensor. Routed experts are stacked there, and have no such name.
std::vector<std::string> gguf_names_of(std::string_view published);

}  // namespace tandem
