#pragma once

// One schema document: which keywords it may have, where its references lead, and which sets its parts make.

#include <deque>
#include <map>
#include <nlohmann/json.hpp>
#include <string_view>
#include <vector>

#include "chat/grammar/schema/values.h"

namespace tandem::schema {

using Json = nlohmann::ordered_json;

// Whether the keyword only describes a value.
bool is_annotation(std::string_view keyword);

// The parts of a document, which must outlive it.
class Subschemas {
 public:
  struct Condition {
    const Json* schema;
    bool holds = true;

    auto operator<=>(const Condition&) const = default;
  };

  explicit Subschemas(const Json& root);

  [[nodiscard]] const Json& root() const { return root_; }
  // Throws Unenforceable unless the reference is a JSON pointer into the document.
  [[nodiscard]] const Json& follow(const Json& reference);
  // Whether the document's draft has validators ignore this keyword of `schema`.
  [[nodiscard]] bool ignores(const Json& schema, std::string_view keyword) const;

  // The set of the values that are in `set` and meet the condition. Sets are only named here, so they may be recursive.
  SetId with(SetId set, Condition condition);
  [[nodiscard]] std::vector<Condition> conditions(SetId set) const { return sets_[set]; }

  // A schema that allows only `value`, an array or an object of the document.
  const Json& spell_out(const Json& value);

 private:
  const Json& root_;
  int draft_ = 2020;
  bool has_inner_ids_ = false;
  std::map<const Json*, const Json*> targets_;
  std::deque<std::vector<Condition>> sets_;
  std::map<std::vector<Condition>, SetId> ids_;
  std::map<const Json*, Json> constants_;
};

}  // namespace tandem::schema
