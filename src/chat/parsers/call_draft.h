#pragma once

#include <cstddef>
#include <set>
#include <string>
#include <string_view>

#include "chat/parsers/answer.h"
#include "chat/parsers/argument_types.h"
#include "chat/templates/markup.h"

namespace tandem::call_parsing {

// What all the readers of one answer share.
struct Context {
  const CallMarkup* markup = nullptr;
  const ToolTypes* tools = nullptr;
  bool constrained = false;  // by a grammar, so the markup is well-formed
  size_t bytes_read_again = 0;

  [[nodiscard]] CallDialect dialect() const { return markup->dialect; }
};

// A call while it is being read. It becomes a part of the answer once its arguments are long enough to be worth
// streaming, so a short call that turns out to be broken is never shown.
class CallDraft {
 public:
  // False if `written` names no tool. An undeclared one needs `may_be_undeclared`.
  bool set_name(std::string_view written, const Context& context, bool may_be_undeclared);
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] bool has_name() const { return !name_.empty(); }
  // Null for an undeclared tool.
  [[nodiscard]] const ToolTypes::Tool* tool() const { return tool_; }
  [[nodiscard]] bool declares(const std::string& key) const { return tool_ != nullptr && tool_->declares(key); }
  // Whether `key` is declared and has no value yet. An undeclared tool takes any key.
  [[nodiscard]] bool awaits(const std::string& key) const;

  // A JSON object without its last brace. Readers only append to it.
  std::string& arguments() { return arguments_; }
  void add_key(const std::string& key);
  // After a whole JSON value has been appended. False unless it is an object, a string that holds one, or empty.
  bool reopen_json();

  void show(Answer& answer);
  // False, with the call abandoned, if the arguments are not valid.
  bool complete(Answer& answer);
  void abandon(Answer& answer);

 private:
  [[nodiscard]] bool may_be_wrapped() const;
  void unwrap();

  std::string name_;
  const ToolTypes::Tool* tool_ = nullptr;
  bool unwraps_ = false;
  std::string arguments_;
  std::set<std::string> keys_;
  bool shown_ = false;
};

// The declared name for one that has the "functions." and the number of a call's id, or else `written`.
std::string_view declared_name(std::string_view written, const ToolTypes& tools);

}  // namespace tandem::call_parsing
