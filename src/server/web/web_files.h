#pragma once

#include <span>
#include <string_view>

namespace tandem::server {

struct WebFile {
  std::string_view name;
  std::string_view bytes;
};

// The files in web/. cmake/embed_web.cmake writes its definition.
std::span<const WebFile> web_files();

}  // namespace tandem::server
