#include "server/web/web_page.h"

#include <algorithm>

#include "server/web/web_files.h"

namespace tandem::server {
namespace {

constexpr std::string_view kFolder = "/web/";
constexpr std::string_view kIndex = "index.html";

// With trusted types required and none allowed, the browser itself refuses to parse any string as markup.
constexpr const char* kPolicy =
    "Content-Security-Policy: default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'";

std::string_view content_type_of(std::string_view name) {
  if (name.ends_with(".html")) return "text/html; charset=utf-8";
  if (name.ends_with(".css")) return "text/css; charset=utf-8";
  if (name.ends_with(".js")) return "text/javascript; charset=utf-8";
  if (name.ends_with(".svg")) return "image/svg+xml";
  return "application/octet-stream";
}

// The index's relative URLs are right only at the root.
std::string_view name_at(std::string_view path) {
  if (path == "/") return kIndex;
  if (!path.starts_with(kFolder) || path.ends_with(kIndex)) return "";
  return path.substr(kFolder.size());
}

}  // namespace

std::optional<HttpPiece> web_page_part(std::string_view path) {
  const std::span<const WebFile> files = web_files();
  const auto file = std::ranges::find(files, name_at(path), &WebFile::name);
  if (file == files.end()) return std::nullopt;
  return HttpPiece{.content_type = content_type_of(file->name),
                   .headers = {kPolicy, "X-Content-Type-Options: nosniff", "Referrer-Policy: no-referrer",
                               "Cache-Control: no-cache"},
                   .body = std::string(file->bytes)};
}

}  // namespace tandem::server
