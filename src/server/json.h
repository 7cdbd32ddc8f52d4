#pragma once

#include <cstddef>
#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace tandem::server {

// Ordered, because chat templates print tool schemas with their keys as the client gave them.
using Json = nlohmann::ordered_json;

inline constexpr size_t kMaxJsonNesting = 64;
// A parsed value takes up to thirty times the memory of its text, so values are counted too. Keys count as values.
inline constexpr size_t kMaxJsonValues = size_t{1} << 20;
// Numbers in a body's input_ids, prompt or tokens are counted apart.
inline constexpr size_t kMaxJsonTokenIds = size_t{1} << 23;

// Takes time linear in the text. An escaped half of a surrogate pair becomes U+FFFD. Throws BadRequest.
Json parse_json(std::string_view text);

// The same, and it must be an object.
Json parse_object(std::string_view body);

// One line. Bytes that are not UTF-8 become U+FFFD.
std::string dump_json(const Json& value);
void append_json(const Json& value, std::string& text);

// A stand-in for a value that is already text, in a fraction of the memory. Only the two functions above understand it.
Json verbatim_json(std::string_view text);

// Writes a long list item by item, as such a stand-in.
class JsonListWriter {
 public:
  void add(const Json& item);
  Json take();

 private:
  std::vector<uint8_t> text_{'['};
};

}  // namespace tandem::server
