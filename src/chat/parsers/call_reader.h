#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "chat/parsers/call_draft.h"
#include "chat/parsers/call_syntax.h"
#include "chat/parsers/lenient_json.h"
#include "chat/parsers/value_reader.h"

namespace tandem::call_parsing {

// Reads one call, and turns its arguments into JSON as they come. In every markup, a call is either an opener followed
// by tagged values or a JSON object, or it is an envelope: a JSON object with the name and the arguments as members.
class CallReader {
 public:
  enum class Status : uint8_t { kMore, kComplete, kBroken };

  // How sure it is that a call is meant.
  struct Setting {
    bool in_block = false;  // so it may name an undeclared tool, or lack all its closers
    bool may_be_quoted = false;
    bool starts_line = false;
  };

  // From after the call's opener, or from after an envelope's first brace if `opener` is null.
  CallReader(size_t position, const Tag* opener, Setting setting, const Context& context);

  Status read(const Output& output, Context& context, Answer& answer);

  // The closer of a complete call may still follow it.
  [[nodiscard]] size_t position() const { return read_; }

 private:
  enum class State : uint8_t { kBody, kValue, kMember, kJson, kAfterJson, kComplete, kBroken };

  // Each returns false to wait for more output.
  bool read_body(const Output& output, const Context& context);
  bool read_value(const Output& output, Context& context);
  bool read_member(const Output& output);
  bool read_json(const Output& output, const Context& context);
  bool read_after_json(const Output& output, const Context& context);

  void start_value(const Tag& key, const Context& context);
  void start_json(std::optional<std::string> member);
  void end_json(const Context& context);
  void add_loose_members();
  // Moves past white space and stray punctuation.
  void skip_filler(const Output& output, std::string_view punctuation);

  size_t read_;
  Setting setting_;
  State state_;
  CallDraft call_;
  bool has_arguments_ = false;

  // Of a tagged value.
  std::optional<ValueReader> value_;
  ArgumentType type_;
  size_t value_start_ = 0;  // of what has not been written yet
  bool streams_string_ = false;
  bool trims_newlines_ = false;

  // Of JSON.
  LenientJson json_;
  size_t string_start_ = 0;
  bool fenced_ = false;
  bool lacks_brace_ = false;

  // Of an envelope.
  bool is_envelope_;
  int open_braces_ = 0;
  std::optional<std::string> member_;  // the key of the value being read, unless that is the arguments
  std::string member_value_;
  std::vector<std::pair<std::string, std::string>> loose_members_;  // neither the name nor the arguments
};

}  // namespace tandem::call_parsing
