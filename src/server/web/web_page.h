#pragma once

#include <optional>
#include <string_view>

#include "net/http_server.h"

namespace tandem::server {

// The page at "/", or one of its files at "/web/NAME".
std::optional<HttpPiece> web_page_part(std::string_view path);

}  // namespace tandem::server
