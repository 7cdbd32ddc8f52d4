#include "chat/grammar/call_grammar.h"

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "chat/grammar/schema/json_program.h"
#include "chat/grammar/schema/pattern.h"
#include "chat/parsers/argument_types.h"
#include "chat/templates/conversation.h"

namespace tandem {
namespace {

using schema::Language;
using schema::Objects;
using schema::Op;
using schema::OpId;
using schema::Values;

Language matching(std::string_view pattern) { return schema::pattern_language(pattern, schema::Reading::kStandard); }

// Names that the parser reads back from a tag as they are.
const schema::Strings& tag_names() {
  constexpr int kLongest = 60;
  static const schema::Strings names{matching(R"(^[^\x00-\x20"<>]([^\x00-\x1f"<>]*[^\x00-\x20"<>])?$)"), 0, kLongest};
  return names;
}

// The bare texts that the parser returns as the strings that they spell. Requests share these, and so their masks.
Language unambiguous_texts(const ArgumentType& type) {
  // A sample shows what the parser does with all texts of its kind.
  constexpr auto kKinds = std::to_array<std::pair<std::string_view, std::string_view>>({
      {"7", R"(-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?)"},
      {"true", "true|false"},
      {"True", "True|False"},
      {"null", "null"},
      {"None", "None"},
      {"[]", R"(\[[\s\S]*\])"},
      {"{}", R"(\{[\s\S]*\})"},
      {"\"x\"", R"("[\s\S]*")"},
      {" x ", R"([ \t\r\n][\s\S]*|[\s\S]*[ \t\r\n])"},
      {"", ""},
  });
  std::string ambiguous;
  for (const auto& [sample, pattern] : kKinds) {
    if (type.to_json(sample) != fmt::format("\"{}\"", escape_json(sample))) ambiguous += fmt::format("|{}", pattern);
  }
  if (ambiguous.empty()) return schema::all_strings();
  static std::mutex mutex;
  static std::map<std::string, Language> known;
  const std::scoped_lock lock(mutex);
  Language& texts = known[ambiguous];
  if (!texts)
    texts = without(schema::all_strings(), matching(fmt::format(R"(^[ \t\r\n]*({})[ \t\r\n]*$)", ambiguous.substr(1))));
  return texts;
}

// The types other than strings that the parser returns as they are.
unsigned types_read_as_json(const ArgumentType& type) {
  unsigned types = 0;
  for (const auto& [sample, kind] : {std::pair{"7", schema::kNumber},
                                     {"true", schema::kBoolean},
                                     {"null", schema::kNull},
                                     {"[]", schema::kArray},
                                     {"{}", schema::kObject}}) {
    if (type.to_json(sample) == sample) types |= kind;
  }
  return types;
}

// Each newline of a marker is optional, as a family's releases differ in that.
OpId loose_marker(schema::Program& program, std::string_view marker, OpId next) {
  for (size_t newline = marker.rfind('\n'); newline != std::string_view::npos; newline = marker.rfind('\n')) {
    next = program.literal(marker.substr(newline + 1), next);
    next = program.fork({program.literal("\n", next), next});
    marker = marker.substr(0, newline);
  }
  return program.literal(marker, next);
}

// One tool's arguments, in a markup that has tags for each.
class TaggedArguments {
 public:
  TaggedArguments(schema::Program& program, const CallMarkup& markup, const schema::Schema& schema,
                  std::function<ArgumentType(const std::string&)> type_of, bool strict, schema::Budget& budget)
      : program_(program),
        markup_(markup),
        schema_(schema),
        type_of_(std::move(type_of)),
        strict_(strict),
        budget_(budget) {}

  OpId write(OpId next) {
    const OpId done = program_.add({Op::kReturn});
    const OpId start = program_.fork();
    bool is_possible = false;
    for (Objects objects : schema_[schema_.root()].objects) {
      if (!drop_unwritable(objects)) continue;
      program_.add_branch(start, arguments(objects, program_.literal(markup_.call_close, done)));
      is_possible = true;
    }
    if (!is_possible)
      fail<BadRequest>(R"(this model's markup cannot hold the arguments that "required" or "minProperties" asks for)");
    return program_.call(start, 1, next);
  }

 private:
  // Those that can be written so that the parser returns them.
  Values writable(schema::SetId set, const std::string& key) const {
    budget_.spend(schema::Budget::kStepsPerLook / 4);
    if (!strict_) return schema_[set];
    const ArgumentType type = type_of_(key);
    const bool declares = !markup_.json_key_close.empty();
    Values values = schema_[set].only(schema::kString | types_read_as_json(declares ? type.declared_as(false) : type));
    values.keep_strings({unambiguous_texts(declares ? type.declared_as(true) : type)});
    for (schema::Strings& strings : values.strings) {
      // Elsewhere the guard keeps the closing tag out, but a short list of strings could lead into it.
      if (auto listed = strings.list(kFewStrings);
          listed && std::erase_if(*listed, [&](const std::string& text) { return guard_->finds(text); }) > 0)
        strings.language = schema::words(*listed);
    }
    values.limit_size(schema::kString, 0, schema::kUnlimited);
    return values;
  }

  // Returns whether any of the objects are left.
  bool drop_unwritable(Objects& objects) const {
    bool lost_required = false;
    std::erase_if(objects.properties, [&](const Objects::Property& property) {
      const bool is_lost = !tag_names().language->accepts(property.name) || property.name.size() > kLongestName ||
                           writable(property.value, property.name).empty();
      lost_required = lost_required || (is_lost && property.required && strict_);
      return is_lost;
    });
    for (Objects::Others& others : objects.others) {
      others.keys.language = schema::both(others.keys.language, tag_names().language);
      others.keys.max = std::min(others.keys.max, tag_names().max);
    }
    std::erase_if(objects.others, [&](const Objects::Others& others) {
      return schema::Lengths(others.keys).is_empty() || writable(others.value, "").empty();
    });
    return !lost_required && schema_.height(objects) <= kMaxArgumentNesting;
  }

  OpId arguments(const Objects& objects, OpId close) {
    const schema::KeyRules* rules = json_.key_rules(objects);
    const OpId key = program_.fork();
    const OpId tag = program_.fork(
        {program_.add({.kind = Op::kKeysComplete, .next = close, .keys = rules}),
         program_.add({.kind = Op::kTakesKey, .next = program_.literal(markup_.key_open, key), .keys = rules})});
    const OpId gap = program_.space(tag);
    std::vector<Op::Word> names;
    names.reserve(objects.properties.size());
    for (const Objects::Property& property : objects.properties)
      names.push_back({property.name, value(property.value, property.name, gap), static_cast<int>(names.size())});
    program_.add_branch(key, program_.one_of(std::move(names), rules));
    for (const Objects::Others& others : objects.others) {
      schema::TextRule rule = schema::text_rule(others.keys, false, nullptr);
      rule.is_key = true;
      const OpId other = program_.text(std::move(rule), value(others.value, "", gap));
      program_.add_branch(
          key, program_.add(
                   {.kind = Op::kTakesOtherKey, .next = other, .number = schema_.height(others.value), .keys = rules}));
    }
    // GLM's name ends with a newline, or since 4.7 with the next tag.
    return markup_.name_close == "\n" ? program_.fork({program_.literal("\n", gap), tag})
                                      : program_.literal(markup_.name_close, gap);
  }

  // Qwen3-Coder and Qwen3.5 were trained on Python's spelling of an argument that is true, false or null.
  void add_python_literals(const Values& values, const std::string& key, OpId choice, OpId next) {
    for (const auto& [kind, python, json] : {std::tuple{schema::kTrue, "True", "true"},
                                             {schema::kFalse, "False", "false"},
                                             {schema::kNull, "None", "null"}}) {
      if ((values.literals & kind) != 0 && type_of_(key).to_json(python) == json)
        program_.add_branch(choice, program_.literal(python, next));
    }
  }

  // From the end of the key on.
  OpId value(schema::SetId set, const std::string& key, OpId next) {
    const Values values = writable(set, key);
    OpId close = program_.literal(markup_.value_close, next);
    // The parser takes a newline before the closing tag for part of that tag.
    const bool has_margin = bare_close_ != markup_.value_close;
    if (has_margin)
      close = program_.fork({close, program_.add({Op::kNotAfterNewline, program_.literal(bare_close_, next)})});

    const OpId text = program_.fork();
    for (const schema::Strings& strings : values.strings) {
      schema::TextRule rule = schema::text_rule(strings, false, guard_);
      rule.notes_newline = has_margin;
      program_.add_branch(text, program_.text(std::move(rule), close));
    }
    const Values others = values.only(schema::kAllTypes & ~schema::kString);
    const OpId json = others.empty() ? program_.fork() : json_.value(others, close);
    if (markup_.json_key_close.empty()) {
      const OpId either = program_.fork({text, json});
      if (markup_.dialect == CallDialect::kQwenCoder) add_python_literals(values, key, either, close);
      return has_margin ? program_.literal(markup_.key_close, either)
                        : loose_marker(program_, markup_.key_close, either);
    }
    std::vector<Op::Word> tags;
    if (!values.strings.empty()) tags.push_back({std::string(markup_.key_close), text});
    if (!others.empty()) tags.push_back({std::string(markup_.json_key_close), json});
    return program_.one_of(std::move(tags));
  }

  static constexpr size_t kFewStrings = 64;
  static constexpr size_t kLongestName = 240;  // in bytes

  schema::Program& program_;
  const CallMarkup& markup_;
  const schema::Schema& schema_;
  std::function<ArgumentType(const std::string&)> type_of_;
  bool strict_;
  schema::Budget& budget_;
  std::string_view bare_close_ = markup_.value_close.substr(markup_.value_close.find('<'));
  const schema::Guard* guard_ = schema::Guard::of({bare_close_});
  schema::JsonProgram json_{program_, schema_, {.guard = guard_}};
};

// From the end of the name to the end of the call.
OpId add_arguments(schema::Program& program, const CallMarkup& markup, const Conversation::Json& function,
                   const ToolTypes& types, schema::Budget& budget, OpId next) {
  static const Conversation::Json anything = true;
  const Conversation::Json& parameters = member(function, "parameters");
  const bool strict = flag_member(function, "strict", false);
  const schema::Schema schema =
      schema::read_schema(parameters.is_null() ? anything : parameters, strict, schema::kObject, budget);
  if (markup.key_open.empty()) {
    if (schema.height(schema.root()) > kMaxArgumentNesting)
      fail<BadRequest>(R"("required" nests the arguments too deeply)");
    next =
        schema::JsonProgram(program, schema, {}).value(schema[schema.root()], program.literal(markup.call_close, next));
    return program.literal(markup.name_close, next);
  }
  const auto type_of = [&](const std::string& key) { return types.of(text_member(function, "name"), key); };
  return TaggedArguments(program, markup, schema, type_of, strict, budget).write(next);
}

}  // namespace

OpId add_calls(schema::Program& program, const CallMarkup& markup, const Conversation::Json& tools, bool parallel,
               schema::Budget& budget) {
  if (tools.empty()) return program.fork();
  static const schema::Strings call_number = schema::pattern_strings("^[0-9]{1,4}$", schema::Reading::kStandard);
  const ToolTypes types(tools);
  const OpId after_call = program.fork({program.literal(markup.block_close, program.add({Op::kReturn}))});
  std::vector<Op::Word> names;
  for (const Conversation::Json& tool : tools) {
    const Conversation::Json& function = member(tool, "function");
    const std::string name = text_member(function, "name");
    OpId rest = 0;
    try {
      rest = add_arguments(program, markup, function, types, budget, after_call);
    } catch (const BadRequest& problem) {
      fail<BadRequest>("In the schema of the tool {:.100}, {}", name, problem.what());
    } catch (const schema::Unenforceable& problem) {
      fail<BadRequest>(R"(In the schema of the tool {:.100}, a "pattern" or "enum" {} in this model's markup)", name,
                       problem.what());
    }
    if (markup.numbers_calls) rest = program.literal(":", program.text(call_number, nullptr, rest));
    names.push_back({fmt::format("{}{}{}", markup.call_open, markup.numbers_calls ? "functions." : "", name), rest});
  }
  const OpId call = program.one_of(std::move(names));
  if (parallel) program.add_branch(after_call, loose_marker(program, markup.between_calls, call));
  return program.literal(markup.block_open, call);
}

std::vector<std::string_view> call_openers(const CallMarkup& markup) {
  switch (markup.dialect) {
    case CallDialect::kDsml:
      return {markup.trigger(), markup.call_open.substr(0, markup.call_open.find(" name="))};
    case CallDialect::kMinimax:
      return {markup.trigger(), "<invoke name="};
    case CallDialect::kQwenCoder:
      return {markup.trigger(), "<function="};
    case CallDialect::kGranite:
      return {markup.trigger(), "<|tool_call|>"};
    default:
      return {markup.trigger()};
  }
}

}  // namespace tandem
