#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace tandem {

// A stretch of what a model says. Parts are only ever added, and only the last one grows.
struct AnswerPart {
  enum Kind : uint8_t { kReasoning, kText, kCall };
  // Of a call. A long one that turns out to be broken stays, as a stream may have shown its start, but its arguments
  // are never valid JSON.
  enum State : uint8_t { kOpen, kComplete, kBroken };

  Kind kind = kText;
  std::string text;  // of a call, its arguments
  std::string name;
  State state = kOpen;

  bool operator==(const AnswerPart&) const = default;
};

using Answer = std::vector<AnswerPart>;

}  // namespace tandem
