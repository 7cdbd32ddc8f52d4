#include "chat/grammar/schema/json_program.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "chat/grammar/schema/numerals.h"

namespace tandem::schema {
namespace {

std::string spell_key(const std::string& name, const Guard* guard) {
  std::string text = nlohmann::json(name).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  // Every marker starts with this.
  while (guard != nullptr && guard->finds(text)) text.replace(text.find('<'), 1, "\\u003c");
  return text;
}

}  // namespace

OpId JsonProgram::value(const Values& values, OpId next) {
  const OpId start = program_.fork();
  add_values(start, values);
  while (!unwritten_.empty()) {
    const SetId set = unwritten_.back();
    unwritten_.pop_back();
    add_values(subroutines_[set], schema_[set]);
  }
  return program_.call(start, 1, next);
}

const KeyRules* JsonProgram::key_rules(const Objects& objects) {
  KeyRules rules{.min = objects.min, .max = objects.max, .in_order = options_.in_order};
  for (const Objects::Property& property : objects.properties)
    rules.keys.push_back({property.required ? rules.required++ : -1, schema_.height(property.value)});
  for (const Objects::Others& others : objects.others)
    rules.other_height = std::min(rules.other_height, schema_.height(others.value));
  return program_.keep(std::move(rules));
}

OpId JsonProgram::member(SetId set, OpId next) {
  if (!subroutines_.contains(set)) {
    subroutines_[set] = program_.fork();
    unwritten_.push_back(set);
  }
  return program_.call(subroutines_[set], 1, next);
}

void JsonProgram::add_values(OpId fork, const Values& values) {
  for (const auto& [literal, word] : {std::pair{kNull, "null"}, {kTrue, "true"}, {kFalse, "false"}}) {
    if ((values.literals & literal) != 0) program_.add_branch(fork, program_.literal(word, return_));
  }
  if (values.numerals != no_strings())
    program_.add_branch(fork, program_.text({values.numerals, 0, kLongestNumeral}, nullptr, return_));
  for (const Strings& strings : values.strings) program_.add_branch(fork, quoted(strings, false, return_));
  // The call has counted the first level.
  for (const Arrays& arrays : values.arrays)
    program_.add_branch(fork, program_.add({Op::kRoomFor, array(arrays), schema_.height(arrays) - 1}));
  for (const Objects& objects : values.objects)
    program_.add_branch(fork, program_.add({Op::kRoomFor, object(objects), schema_.height(objects) - 1}));
}

OpId JsonProgram::array(const Arrays& arrays) {
  const OpId close = program_.add({Op::kCountAtLeast, program_.literal("]", return_), arrays.min});
  const auto if_room = [&](SetId item, OpId next) {
    return program_.add({Op::kCountBelow, program_.add({Op::kRoomFor, next, schema_.height(item)}), arrays.max});
  };
  const auto after_item = [&](OpId choices) { return program_.add({Op::kCount, program_.space(choices)}); };
  const auto after_comma = [&](SetId set, OpId item) {
    return if_room(set, program_.literal(",", program_.space(item)));
  };

  const OpId loop = program_.fork({close});
  OpId item = member(arrays.rest, after_item(loop));
  program_.add_branch(loop, after_comma(arrays.rest, item));
  for (size_t i = arrays.prefix.size(); i-- > 0;)
    item = member(arrays.prefix[i], after_item(program_.fork({close, after_comma(arrays.item(i + 1), item)})));
  return program_.literal("[", program_.space(program_.fork({close, if_room(arrays.item(0), item)})));
}

OpId JsonProgram::object(const Objects& objects) {
  const KeyRules* rules = key_rules(objects);
  const OpId close = program_.add({.kind = Op::kKeysComplete, .next = program_.literal("}", return_), .keys = rules});
  const OpId key = program_.fork();
  const OpId more =
      program_.add({.kind = Op::kTakesKey, .next = program_.literal(",", program_.space(key)), .keys = rules});
  const OpId after_value = program_.space(program_.fork({close, more}));
  const auto after_key = [&](SetId set) {
    return program_.space(program_.literal(":", program_.space(member(set, after_value))));
  };

  std::vector<Op::Word> names;
  names.reserve(objects.properties.size());
  for (const Objects::Property& property : objects.properties)
    names.push_back(
        {spell_key(property.name, options_.guard), after_key(property.value), static_cast<int>(names.size())});
  program_.add_branch(key, program_.one_of(std::move(names), rules));
  for (const Objects::Others& others : objects.others) {
    const OpId other = quoted(others.keys, true, after_key(others.value));
    program_.add_branch(
        key, program_.add(
                 {.kind = Op::kTakesOtherKey, .next = other, .number = schema_.height(others.value), .keys = rules}));
  }
  return program_.literal("{", program_.space(program_.fork({close, key})));
}

OpId JsonProgram::quoted(const Strings& strings, bool is_key, OpId next) {
  TextRule rule = text_rule(strings, true, options_.guard);
  rule.is_key = is_key;
  return program_.literal("\"", program_.text(std::move(rule), program_.literal("\"", next)));
}

}  // namespace tandem::schema
