#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "server/generation.h"
#include "server/json.h"

namespace tandem::server {

// How much of a sequence earlier events have carried.
struct Sent {
  bool anything = false;
  size_t tokens = 0;
  size_t text_bytes = 0;
};

// Puts one request's sequences into a protocol's words.
class Translation {
 public:
  virtual ~Translation() = default;

  [[nodiscard]] virtual bool streamed() const = 0;

  // Whether each event is named after its "type", in which case no [DONE] follows the last.
  [[nodiscard]] virtual bool names_events() const { return false; }

  virtual Json whole(std::span<const Sequence> sequences) = 0;

  // For a stream: the events for what is new in one sequence, and those that follow the end of the last.
  virtual std::vector<Json> events(size_t index, const Sequence& sequence, const Sent& sent) = 0;
  virtual std::vector<Json> closing_events(std::span<const Sequence> sequences) = 0;
};

// Adds the prompts of a request's body to `generation`. Throws BadRequest.
using RequestReader = std::unique_ptr<Translation> (*)(Json& body, const ServedModel& model, Generation& generation);

// The body of an error reply, or the event that ends a stream early.
using ErrorWriter = Json (*)(int status, std::string_view message, bool in_stream);

// 32 random hexadecimal digits.
std::string new_request_id();

}  // namespace tandem::server
