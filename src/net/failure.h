#pragma once

// Why a request gets no answer. Each protocol puts a Failure into its own words.

#include <cstddef>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/error.h"

namespace tandem {

// A request that does not fit the context. Agents recognise this by its wording, and then compact their conversation.
struct Overflow {
  size_t prompt_tokens = 0;
  size_t new_tokens = 0;  // that the client asked for; 0 if the prompt alone leaves no room
  size_t context = 0;
};

struct Failure {
  int status = 500;
  std::string message;
  std::optional<Overflow> overflow;
  std::vector<std::string> headers;  // as in HttpPiece
};

// Its message has OpenAI's wording.
class ContextOverflow : public BadRequest {
 public:
  explicit ContextOverflow(const Overflow& overflow);
  [[nodiscard]] Failure failure() const { return {400, what(), overflow_}; }

 private:
  Overflow overflow_;
};

// What follows any protocol's wording of an overflow.
inline constexpr const char* kOverflowRemedy = "Send less, or start the server with a larger --context-length";

// The request is fine, but the server has too many. It gets a 503.
class Overloaded : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A 503 that tells the client to come back.
Failure unavailable(std::string message);

}  // namespace tandem
