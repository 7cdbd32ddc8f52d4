#pragma once

#include "server/protocols/reply.h"

// The routes for those who run the server. Each throws BadRequest.
namespace tandem::server::operations {

HttpPiece metrics(const Call& call);
HttpPiece server_info(const Call& call);
HttpPiece flush_cache(const Call& call);
HttpPiece abort_request(const Call& call);
HttpPiece tokenize(const Call& call);
HttpPiece detokenize(const Call& call);
std::unique_ptr<HttpReply> health_generate(const Call& call);

}  // namespace tandem::server::operations
