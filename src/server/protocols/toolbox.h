#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "server/protocols/field.h"

namespace tandem::server {

// A request's tools. Models know only a flat list of functions with JSON arguments, so a tool in a namespace is shown
// under a longer name, and a custom tool, which takes free text, as a function with one string argument.
class Toolbox {
 public:
  enum class Kind : uint8_t { kFunction, kCustom, kToolSearch };

  // As the client knows it.
  struct Tool {
    std::string space;  // its namespace, if any
    std::string name;
    Kind kind = Kind::kFunction;
  };

  // `definition` has the description, and the parameters or the format. `preface` goes before the description.
  // A tool that is declared again replaces its earlier self. Throws BadRequest.
  void add(const Tool& tool, const Field& definition, std::string_view preface = {}, bool is_deferred = false);
  // A tool of a chat, which reaches the prompt as it was written.
  void add_verbatim(Json declaration);
  // Notes a tool that only the protocol owner's own servers can run.
  void leave_out(std::string_view type);

  // The text for a search result that names a tool. For a deferred tool it holds the definition, which then stays out
  // of the prompt's head, so that finding a tool does not change the cached prefix.
  std::string announce(const std::string& shown_name);

  // Sets a chat's `tools`, and returns how many at the end of them were announced. It also logs what was left out.
  // Call it once, and last.
  size_t declare_in(Json& chat);

  // The name by which the model knows a tool, whether or not it is declared.
  [[nodiscard]] std::string shown_name(std::string_view space, std::string_view name) const;
  [[nodiscard]] std::vector<std::string> shown_names_in(const std::set<std::string_view>& spaces) const;
  // The tool that a model means by a name. An unknown one is a function, which the client will report as missing.
  [[nodiscard]] Tool find(const std::string& called) const;

 private:
  struct Entry {
    Tool tool;
    size_t place;  // in declarations_
    bool is_deferred = false;
    bool is_announced = false;
  };

  std::map<std::string, Entry> shown_;
  // Other spellings of a tool in a namespace, `name` and `space.name`: its shown name, or nothing if several have it.
  std::map<std::string, std::optional<std::string>> aliases_;
  std::set<std::string> left_out_;
  Json declarations_ = Json::array();
};

// Between a custom tool's text and the JSON arguments of the function that stands for it.
std::string custom_arguments(std::string_view input);
std::string custom_input(std::string_view arguments);

}  // namespace tandem::server
