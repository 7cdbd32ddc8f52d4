#pragma once

#include "server/protocols/reply.h"

namespace tandem::server {

// What the web page's live view polls.
HttpPiece live(const Call& call);

}  // namespace tandem::server
