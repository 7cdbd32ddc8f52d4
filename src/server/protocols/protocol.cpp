#include "server/protocols/protocol.h"

#include "base/entropy.h"

namespace tandem::server {

std::string new_request_id() { return fmt::format("{:016x}{:016x}", random_bits(), random_bits()); }

}  // namespace tandem::server
