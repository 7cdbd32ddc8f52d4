#pragma once

#include <map>
#include <vector>

#include "chat/grammar/schema/program.h"
#include "chat/grammar/schema/values.h"

namespace tandem::schema {

// Adds to a program the operations that write a schema's values as JSON.
class JsonProgram {
 public:
  struct Options {
    const Guard* guard = nullptr;  // optional: what strings must not contain
    bool in_order = false;         // required keys come in the schema's order
  };

  // The program and the schema must outlive it.
  JsonProgram(Program& program, const Schema& schema, Options options)
      : program_(program), schema_(schema), options_(options) {}

  // One of the values, whose members are sets of the schema.
  OpId value(const Values& values, OpId next);
  // Of objects whose properties all have values.
  const KeyRules* key_rules(const Objects& objects);

 private:
  // Members are subroutines, so that sets are shared and may be recursive.
  OpId member(SetId set, OpId next);
  void add_values(OpId fork, const Values& values);
  OpId array(const Arrays& arrays);
  OpId object(const Objects& objects);
  OpId quoted(const Strings& strings, bool is_key, OpId next);

  Program& program_;
  const Schema& schema_;
  Options options_;
  OpId return_ = program_.add({Op::kReturn});
  std::map<SetId, OpId> subroutines_;
  std::vector<SetId> unwritten_;
};

}  // namespace tandem::schema
