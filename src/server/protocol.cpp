#include "server/protocol.h"

#include <fmt/core.h>

#include <random>

namespace tandem::server {

std::string new_request_id() {
  thread_local std::random_device source;
  return fmt::format("{:08x}{:08x}{:08x}{:08x}", source(), source(), source(), source());
}

}  // namespace tandem::server
