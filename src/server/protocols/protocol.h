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
  // Events that add nothing to an unfinished sequence, so that a client which sees silence does not hang up.
  virtual std::vector<Json> keep_alive_events(size_t index, const Sequence& sequence, const Sent& sent) = 0;
  // Those that end the stream early.
  virtual std::vector<Json> failure_events(const Failure& failure) = 0;

  // Whether the protocol has a word for an aborted reply. If not, an abort is a failure.
  [[nodiscard]] virtual bool reports_aborts() const { return true; }
  // Whether a stream begins even for this failure, rather than giving way to an error reply.
  [[nodiscard]] virtual bool streams_failure(const Failure& /*failure*/) const { return false; }
};

// Adds the prompts of a request's body to `generation`. Throws BadRequest.
using RequestReader = std::unique_ptr<Translation> (*)(Json& body, const ServedModel& model, Generation& generation);

// The body of an error reply.
using ErrorWriter = Json (*)(const Failure& failure);

// 32 random hexadecimal digits.
std::string new_request_id();

}  // namespace tandem::server
