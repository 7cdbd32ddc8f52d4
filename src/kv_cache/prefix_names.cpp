#include "kv_cache/prefix_names.h"

#include <fmt/ranges.h>
#include <openssl/sha.h>

#include <array>

#include "backend/views.h"

namespace tandem {
namespace {

std::string sha256_hex(std::string_view bytes) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> hash{};
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(), hash.data());
  return fmt::format("{:02x}", fmt::join(hash, ""));
}

}  // namespace

PrefixNames::PrefixNames(std::string_view identity) : model_hash_(sha256_hex(identity)) {}

std::string PrefixNames::stem() const { return model_hash_ + "-"; }

std::vector<std::string> PrefixNames::of_pages(const std::string& salt, std::span<const int32_t> tokens) const {
  std::vector<std::string> names;
  // The salt's hash is marked, or a salt that spelt out a page could stand for that page.
  std::string chain = sha256_hex("salt:" + salt);
  for (; tokens.size() >= kPageTokens; tokens = tokens.subspan(kPageTokens)) {
    chain = sha256_hex(chain.append(reinterpret_cast<const char*>(tokens.data()), kPageTokens * sizeof(int32_t)));
    names.push_back(stem() + chain);
  }
  return names;
}

}  // namespace tandem
