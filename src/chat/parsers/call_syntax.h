#pragma once

// The tags of tool calls, as models really write them: with other spacing, quotes and attributes, or misspelt.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "chat/templates/markup.h"

namespace tandem::call_parsing {

// A model's output so far.
struct Output {
  enum State : uint8_t { kGrowing, kEndsTurn, kCutOff };

  std::string_view text;
  State state = kGrowing;
};

inline bool is_blank(char c) { return c == ' ' || c == '\n' || c == '\t' || c == '\r'; }

// Reads a bounded stretch of an output. Once it is starved(), what it has read may change with the next token, so the
// caller must discard it and try again later. That keeps results independent of where the output was cut.
class Lookahead {
 public:
  Lookahead(const Output& output, size_t position) : output_(output), position_(position), limit_(position + kBytes) {}

  // Zero at the end.
  char peek();
  // Each moves past what it has read.
  bool take(std::string_view text);
  std::string_view take_until(std::string_view stops);
  void skip_blanks();

  bool at_end();
  bool at_end_of_turn() { return at_end() && output_.state == Output::kEndsTurn; }
  [[nodiscard]] bool starved() const { return starved_; }
  [[nodiscard]] size_t position() const { return position_; }
  void move_to(size_t position) { position_ = position; }

 private:
  static constexpr size_t kBytes = 768;

  Output output_;
  size_t position_;
  size_t limit_;
  bool starved_ = false;
};

struct Tag {
  // A block holds calls. The <tool_call> around each call of Qwen and GLM counts as a block.
  enum Kind : uint8_t {
    kNone,
    kBlockOpen,
    kCallOpen,
    kSeparator,  // between the name and JSON arguments
    kKey,        // all that comes before a value
    kValueClose,
    kCallClose,
    kBlockClose,
    kOtherClose,
  };

  Kind kind = kNone;
  std::string name;    // of the tool or the key; of kOtherClose, its word, unless it has the markup's prefix
  bool loose = false;  // misspelt, or from another markup
  bool self_closing = false;
  std::optional<bool> is_string;  // DSML's attribute

  [[nodiscard]] bool opens() const { return kind == kBlockOpen || kind == kCallOpen; }
  [[nodiscard]] bool closes() const { return kind >= kCallClose; }
};

// Whether all the tags are special tokens, with JSON arguments between them.
inline bool uses_token_tags(CallDialect dialect) {
  return dialect == CallDialect::kDeepseekV3 || dialect == CallDialect::kKimi;
}

// These move past what they return, and do not move if they return nothing.
Tag read_tag(Lookahead& ahead, CallDialect dialect);
// Where an argument may start. It also reads a key of GLM's that lacks its opening tag.
Tag read_tag_or_key(Lookahead& ahead, CallDialect dialect);
// A tool's name that no tag holds.
std::string_view read_name(Lookahead& ahead);
// The kCallOpen of a markup with token tags, from its name on. It is loose if the separator is missing.
Tag read_name_and_separator(Lookahead& ahead, CallDialect dialect);
// The opening of a Markdown fence around JSON.
bool read_json_fence(Lookahead& ahead);

}  // namespace tandem::call_parsing
