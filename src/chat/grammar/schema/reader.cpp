#include "chat/grammar/schema/reader.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <ctime>
#include <functional>
#include <set>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "chat/grammar/schema/numerals.h"
#include "chat/grammar/schema/pattern.h"
#include "chat/grammar/schema/subschemas.h"
#include "chat/templates/conversation.h"

namespace tandem::schema {
namespace {

constexpr size_t kMaxSteps = 50'000'000;
constexpr double kMaxSeconds = 3;

struct Overspent : BadRequest {
  Overspent() : BadRequest("the request's schemas are too large or too complex") {}
};

double thread_seconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

enum class Mode : uint8_t {
  kStrict,   // may lose valid values, and never keeps an invalid one
  kLenient,  // leaves out what it cannot enforce without loss
  kBound,    // never loses a valid value, so an empty result proves that there is none
};

// A keyword in its schema, and whether the values that are wanted pass it or fail it.
struct Use {
  const Json& schema;
  std::string_view keyword;
  const Json& argument;
  bool holds;
};

const Json& expect(std::reference_wrapper<const Json> argument, bool is_right, const char* what) {
  if (!is_right) throw Unenforceable(fmt::format("must be {}", what));
  return argument.get();
}

const Json& as_list(const Json& argument) { return expect(argument, argument.is_array(), "a list"); }
const Json& as_map(const Json& argument) { return expect(argument, argument.is_object(), "an object"); }
const Json& as_number(const Json& argument) { return expect(argument, argument.is_number(), "a number"); }
const Json& as_schema(const Json& argument) {
  return expect(argument, argument.is_object() || argument.is_boolean(),
                "made of schemas, which are objects or booleans");
}
const std::string& as_text(const Json& argument) {
  return expect(argument, argument.is_string(), "made of strings").get_ref<const std::string&>();
}

unsigned type_named(const std::string& name) {
  for (const auto& [known, type] : {std::pair{"null", kNull},
                                    {"boolean", kBoolean},
                                    {"number", kNumber},
                                    {"string", kString},
                                    {"array", kArray},
                                    {"object", kObject}}) {
    if (name == known) return type;
  }
  if (name != "integer") throw Unenforceable(fmt::format("has the unknown name {:.20}", name));
  return 0;
}

// Roughly what it costs to copy them, or to combine them with others.
size_t weight(const Values& values) {
  size_t sum = 8 + 4 * values.numerals->states.size();
  for (const Strings& strings : values.strings) sum += strings.language->edge_count() * (2 + strings.min / 32);
  for (const Arrays& arrays : values.arrays) sum += 4 + arrays.prefix.size();
  for (const Objects& objects : values.objects) {
    sum += 4;
    for (const Objects::Property& property : objects.properties) sum += 2 + property.name.size() / 64;
    for (const Objects::Others& others : objects.others) sum += 2 + others.keys.language->states.size();
  }
  return sum;
}

// Applies keywords to sets of values. Each keyword can also give the values that fail it, for not, oneOf and if.
class Reader {
 public:
  Reader(const Json& root, Mode mode, Budget& budget) : parts_(root), mode_(mode), budget_(budget) {}

  Schema read(unsigned types) try {
    const SetId root = parts_.with(kAnyValue, {&parts_.root()});
    std::vector<Values> sets(2);
    std::vector<bool> seen(2);
    std::vector<SetId> pending;
    const auto reach_members = [&](Values values) {
      for (const Arrays& arrays : values.arrays) {
        for (size_t i = 0; i <= arrays.prefix.size(); ++i) pending.push_back(arrays.item(i));
      }
      for (Objects& objects : values.objects) {
        separate_keys(objects);
        for (const Objects::Property& property : objects.properties) pending.push_back(property.value);
        for (const Objects::Others& others : objects.others) pending.push_back(others.value);
      }
      return values;
    };
    Values top = reach_members(evaluate(root, Values::all().only(types)));
    while (!pending.empty()) {
      const SetId set = pending.back();
      pending.pop_back();
      seen.resize(std::max<size_t>(seen.size(), set + 1));
      sets.resize(seen.size());
      if (!seen[set]) sets[set] = reach_members(evaluate(set, Values::all()));
      seen[set] = true;
    }
    sets.push_back(std::move(top));
    const auto last = static_cast<SetId>(sets.size() - 1);
    return {std::move(sets), last};
  } catch (const Overspent& problem) {
    fail<BadRequest>("{}. This one uses {}", problem.what(), keywords_used());
  }

  // To explain a refusal for which no single keyword is to blame.
  [[nodiscard]] std::string keywords_used() const {
    std::string list;
    for (size_t i = 0; i < kKeywords.size(); ++i) {
      if (used_[i]) list += fmt::format("{}\"{}\"", list.empty() ? "" : ", ", kKeywords[i].name);
    }
    return list.empty() ? "false" : list;
  }

 private:
  struct Keyword {
    std::string_view name;
    unsigned types;  // values of other types pass it
    Values (Reader::*apply)(Values, const Use&);
  };

  static constexpr int kMaxDepth = 100;
  static constexpr size_t kKeywordCount = 38;
  static const std::array<Keyword, kKeywordCount> kKeywords;

  // --- Whole schemas

  Values evaluate(SetId set, Values values) {
    for (const auto& [schema, holds] : parts_.conditions(set)) values = select(std::move(values), *schema, holds);
    if (Lengths({values.numerals, 0, kLongestNumeral}).is_empty()) values.numerals = no_strings();
    budget_.spend(8 * weight(values));  // for their memory
    return values;
  }

  // Those of the values that pass the schema, or that fail it.
  Values select(Values values, const Json& schema, bool holds) {
    budget_.spend(weight(values) + kKeywordCount * schema.size() / 4);
    if (schema.is_boolean()) return schema.get<bool>() == holds ? values : Values();
    if (values.empty() || (!holds && mode_ != Mode::kStrict)) return values;
    as_schema(schema);
    if (mode_ == Mode::kStrict) refuse_unknown_keywords(schema);
    Values failing = holds ? Values() : take_disjoint(values, schema);
    for (size_t i = 0; i < kKeywords.size() && !values.empty(); ++i) {
      const Keyword& keyword = kKeywords[i];
      const auto argument = schema.find(keyword.name);
      if (argument == schema.end()) continue;
      // A keyword of another draft is enforced, but nothing can be said to fail it.
      if ((!holds || mode_ == Mode::kBound) && parts_.ignores(schema, keyword.name)) continue;
      used_[i] = true;
      apply(keyword, {schema, keyword.name, *argument, holds}, values, failing);
    }
    return holds ? values : failing;
  }

  // Narrows `values` if the keyword is to hold, and else adds to `failing`.
  void apply(const Keyword& keyword, const Use& use, Values& values, Values& failing) {
    Values subject = values.only(keyword.types);
    if (subject.empty()) return;
    const int depth = depth_++;
    try {
      if (depth > kMaxDepth) throw Unenforceable("leads back to itself, or is nested too deeply");
      Values result = (this->*keyword.apply)(std::move(subject), use);
      budget_.spend(weight(result) + weight(failing));
      if (use.holds) {
        result.add(values.only(kAllTypes & ~keyword.types));
        values = std::move(result);
      } else {
        failing.add(result);
      }
    } catch (const Unenforceable& reason) {
      leave_out(use.keyword, reason.what());
    } catch (const Json::exception&) {
      leave_out(use.keyword, "is malformed");
    }
    depth_ = depth;
  }

  void leave_out(std::string_view keyword, std::string_view reason) {
    if (mode_ == Mode::kStrict) fail<BadRequest>("the keyword \"{:.60}\" {}", keyword, reason);
    budget_.spend(Budget::kStepsPerLook);
  }

  void refuse_unknown_keywords(const Json& schema) {
    for (const auto& item : schema.items()) {
      if (!is_annotation(item.key()) && std::ranges::count(kKeywords, item.key(), &Keyword::name) == 0)
        leave_out(item.key(), "cannot be enforced");
    }
  }

  // Moves out the arrays and objects that are sure to fail. Splitting those by keyword would only multiply them.
  Values take_disjoint(Values& values, const Json& schema) {
    Values disjoint;
    mode_ = Mode::kBound;
    const auto move_out = [&](auto Values::* alternatives) {
      for (auto& alternative : std::exchange(values.*alternatives, {})) {
        Values one;
        (one.*alternatives).push_back(alternative);
        const bool fails = is_surely_empty(select(std::move(one), schema, true), 3);
        ((fails ? disjoint : values).*alternatives).push_back(std::move(alternative));
      }
    };
    move_out(&Values::arrays);
    move_out(&Values::objects);
    mode_ = Mode::kStrict;
    return disjoint;
  }

  bool is_surely_empty(const Values& values, int levels) {
    if (values.has_scalars() || levels == 0) return values.empty();
    const auto is_empty = [&](SetId set) {
      if (!empty_sets_.contains(set)) empty_sets_[set] = is_surely_empty(evaluate(set, Values::all()), levels - 1);
      return empty_sets_[set];
    };
    const auto has_no_array = [&](const Arrays& arrays) { return arrays.min > 0 && is_empty(arrays.item(0)); };
    const auto has_no_object = [&](const Objects& objects) {
      return std::ranges::any_of(objects.properties,
                                 [&](const auto& each) { return each.required && is_empty(each.value); });
    };
    return std::ranges::all_of(values.arrays, has_no_array) && std::ranges::all_of(values.objects, has_no_object);
  }

  // Takes the properties' names out of the other keys, and makes properties of other keys that are few.
  void separate_keys(Objects& objects) try {
    constexpr size_t kFewKeys = 256;
    for (const Objects::Others& others : objects.others) {
      budget_.spend(others.keys.language->edge_count() + (others.keys.language == all_strings() ? 0 : kFewKeys * 16));
      for (const std::string& name : others.keys.list(kFewKeys).value_or(std::vector<std::string>()))
        declare(objects, name);
    }
    std::erase_if(objects.others, [&](const Objects::Others& others) {
      const bool is_unwanted = objects.lists_keys && !others.invited && objects.min == 0;
      return is_unwanted || others.value == kNoValue || others.keys.list(kFewKeys);
    });
    if (objects.others.empty()) return;
    std::vector<std::string> names;
    names.reserve(objects.properties.size());
    for (const Objects::Property& property : objects.properties) names.push_back(property.name);
    const Language declared = words(names);
    for (Objects::Others& others : objects.others) others.keys.language = paid(without(others.keys.language, declared));
    std::erase_if(objects.others, [](const Objects::Others& others) { return Lengths(others.keys).is_empty(); });
  } catch (const Unenforceable& reason) {
    leave_out("additionalProperties", reason.what());
    objects.others.clear();
  }

  // --- Helpers of the keywords

  Language paid(Language language) {
    budget_.spend(16 * language->edge_count());
    return language;
  }

  // To match, a string must match for every validator; to fail, for none.
  [[nodiscard]] Reading reading(bool matches) const {
    if (mode_ == Mode::kLenient) return Reading::kStandard;
    return matches && mode_ == Mode::kStrict ? Reading::kNarrow : Reading::kWide;
  }

  const Strings& pattern(const std::string& text, Reading how, bool with_lengths) {
    const std::tuple key(text, how, with_lengths);
    if (!patterns_.contains(key)) {
      const Strings strings = with_lengths ? pattern_strings(text, how) : Strings{pattern_language(text, how)};
      budget_.spend(Budget::kStepsPerLook + 64 * text.size() + 100 * strings.language->edge_count());
      patterns_[key] = strings;
    }
    return patterns_[key];
  }

  Objects::Property& declare(Objects& objects, const std::string& name) {
    budget_.spend(4 + objects.properties.size() / 8 + objects.others.size() * name.size() / 8);
    return objects.declare(name);
  }

  void restrict_set(SetId& set, const Json& schema, bool holds = true) {
    budget_.spend(8 + 4 * parts_.conditions(set).size());
    set = parts_.with(set, {&as_schema(schema), holds});
  }

  // The objects that have the property, or that lack it.
  Values with_property(Values values, const std::string& name, bool present) {
    std::erase_if(values.objects, [&](Objects& objects) {
      const Objects::Property& property = declare(objects, name);
      return present ? property.value == kNoValue : property.required;
    });
    for (Objects& objects : values.objects) {
      Objects::Property& property = objects.declare(name);
      property.required = present;
      if (!present) property.value = kNoValue;
    }
    return values;
  }

  Values with_failing_property(Values values, const std::string& name, const Json& schema) {
    for (Objects& objects : values.objects) restrict_set(declare(objects, name).value, schema, false);
    return with_property(std::move(values), name, true);
  }

  Values with_failing_item(Values values, size_t index, const Json& schema) {
    for (Arrays& arrays : values.arrays) {
      arrays.prefix.resize(std::max(arrays.prefix.size(), index + 1), arrays.rest);
      restrict_set(arrays.prefix[index], schema, false);
    }
    values.limit_size(kArray, static_cast<int>(index) + 1, kUnlimited);
    return values;
  }

  void unite(Values& sum, const Values& more) {
    budget_.spend(weight(more) + weight(sum));
    sum.add(more);
  }

  // The values that pass, or fail, every one of the schemas.
  Values in_all(Values values, const Json& schemas, bool holds) {
    for (const Json& schema : as_list(schemas)) values = select(std::move(values), schema, holds);
    return values;
  }

  Values in_any(const Values& values, const Json& schemas, bool holds) {
    Values sum;
    for (const Json& schema : as_list(schemas)) unite(sum, select(values, schema, holds));
    return sum;
  }

  Values with_all(Values values, const Json& names, bool holds) {
    Values lacking;
    for (const Json& name : as_list(names)) {
      if (holds) {
        values = with_property(std::move(values), as_text(name), true);
      } else {
        unite(lacking, with_property(values, as_text(name), false));
      }
    }
    return holds ? values : lacking;
  }

  // --- Keywords for any type

  Values type(Values values, const Use& use) {
    unsigned types = mode_ == Mode::kLenient && member(use.schema, "nullable") == true ? kNull : 0;
    bool integers = false;
    for (const Json& name : use.argument) {
      types |= type_named(as_text(name));
      integers = integers || name == "integer";
    }
    const Language numerals = values.numerals;
    values = values.only(use.holds ? types : kAllTypes & ~types);
    if (integers && (types & kNumber) == 0)
      values.numerals = both(numerals, use.holds ? integer_numerals() : fraction_numerals());
    return values;
  }

  Values constants(Values values, const Use& use) {
    std::vector<const Json*> options;
    if (use.keyword == "const") {
      options.push_back(&use.argument);
    } else {
      for (const Json& option : as_list(use.argument)) options.push_back(&option);
    }
    unsigned literals = use.holds && mode_ == Mode::kLenient && member(use.schema, "nullable") == true ? kNull : 0;
    std::vector<std::string> texts;
    std::vector<std::string> numerals;
    Values structures = values.only(use.holds ? 0 : kArray | kObject);
    for (const Json* option : options) {
      if (option->is_string()) {
        texts.push_back(*option);
      } else if (option->is_number() && use.holds) {
        numerals.push_back(numeral_of(*option));
      } else if (option->is_number()) {
        values.numerals = paid(either(numerals_beside(values.numerals, *option, Side::kBelow, true),
                                      numerals_beside(values.numerals, *option, Side::kAbove, true)));
      } else if (option->is_primitive()) {
        literals |= option->is_null() ? kNull : *option == true ? kTrue : kFalse;
      } else if (use.holds) {
        unite(structures, select(values.only(kArray | kObject), parts_.spell_out(*option), true));
      } else {
        structures = select(std::move(structures), parts_.spell_out(*option), false);
      }
    }
    values.literals &= use.holds ? literals : ~literals;
    if (use.holds) {
      values.numerals = both(values.numerals, paid(words(numerals)));
      values.keep_strings({paid(words(texts))});
    } else {
      values.drop_strings(paid(words(texts)));
    }
    structures.add(values.only(kAllTypes & ~(kArray | kObject)));
    return structures;
  }

  Values reference(Values values, const Use& use) {
    return select(std::move(values), parts_.follow(use.argument), use.holds);
  }

  Values all_of(Values values, const Use& use) {
    return use.holds ? in_all(std::move(values), use.argument, true) : in_any(values, use.argument, false);
  }

  Values any_of(Values values, const Use& use) {
    return use.holds ? in_any(values, use.argument, true) : in_all(std::move(values), use.argument, false);
  }

  // The usual way to give each name of a long list a title. No value can pass two such schemas.
  [[nodiscard]] bool are_distinct_names(const Json& schemas) const {
    std::set<std::string> names;
    return std::ranges::all_of(as_list(schemas), [&](const Json& schema) {
      const Json& name = member(schema, "const");
      return name.is_string() && !parts_.ignores(schema, "const") && names.insert(name.get<std::string>()).second;
    });
  }

  Values one_of(Values values, const Use& use) {
    if (mode_ != Mode::kStrict || are_distinct_names(use.argument)) return any_of(std::move(values), use);
    Values sum = use.holds ? Values() : in_all(values, use.argument, false);
    for (const Json& chosen : as_list(use.argument)) {
      Values passing = select(values, chosen, true);
      for (const Json& other : use.argument) {
        if (&other != &chosen && use.holds) passing = select(std::move(passing), other, false);
        if (&other > &chosen && !use.holds) unite(sum, select(passing, other, true));
      }
      if (use.holds) unite(sum, passing);
    }
    return sum;
  }

  Values negation(Values values, const Use& use) { return select(std::move(values), use.argument, !use.holds); }

  Values conditional(Values values, const Use& use) {
    static const Json anything = true;
    if (mode_ == Mode::kBound) return values;
    Values sum;
    for (const auto& [branch, passes] : {std::pair{"then", true}, {"else", false}}) {
      const Json& schema = use.schema.contains(branch) ? use.schema.at(branch) : anything;
      unite(sum, select(select(values, use.argument, passes), schema, use.holds));
    }
    return sum;
  }

  // For a keyword that another one reads.
  Values companion(Values values, const Use& use) { return use.holds ? std::move(values) : Values(); }

  // --- Numbers and strings

  Values bound(Values values, const Use& use) {
    if (use.argument.is_boolean() && use.keyword.starts_with("exclusive")) return companion(std::move(values), use);
    const bool is_lower = use.keyword.ends_with("inimum");
    // Draft 4 makes a bound exclusive with a flag.
    const bool exclusive = use.keyword.starts_with("exclusive") ||
                           member(use.schema, is_lower ? "exclusiveMinimum" : "exclusiveMaximum") == true;
    const Side side = is_lower == use.holds ? Side::kAbove : Side::kBelow;
    values.numerals = paid(numerals_beside(values.numerals, as_number(use.argument), side,
                                           exclusive == use.holds && mode_ != Mode::kBound));
    return values;
  }

  Values multiple_of(Values values, const Use& use) {
    const auto step = expect(use.argument, as_number(use.argument) > 0, "above 0").get<double>();
    if (mode_ != Mode::kBound) values.numerals = paid((use.holds ? multiples : non_multiples)(values.numerals, step));
    return values;
  }

  Values size(Values values, const Use& use) {
    const auto number = as_number(use.argument).get<double>();
    expect(use.argument, number >= 0 && number == std::floor(number), "a count");
    const int count = static_cast<int>(std::min<double>(number, kUnlimited - 1));
    const Type type = use.keyword.ends_with("Length") ? kString : use.keyword.ends_with("Items") ? kArray : kObject;
    const int past = use.holds ? 0 : 1;
    if (use.keyword.starts_with("min") == use.holds) {
      values.limit_size(type, count + past, kUnlimited);
    } else {
      values.limit_size(type, 0, count - past);
    }
    return values;
  }

  Values matching(Values values, const Use& use) {
    const Strings& strings = pattern(as_text(use.argument), reading(use.holds), use.holds);
    if (use.holds) {
      values.keep_strings(strings);
    } else {
      values.drop_strings(strings.language);
    }
    return values;
  }

  // Most validators do not check formats, so no string is sure to fail one.
  Values format(Values values, const Use& use) {
    if (!use.holds || mode_ == Mode::kBound) return companion(std::move(values), use);
    values.keep_strings(format_strings(as_text(use.argument)));
    return values;
  }

  // --- Arrays

  Values leading_items(Values values, const Use& use) {
    const Json& schemas = as_list(use.argument);
    if (!use.holds) {
      Values failing;
      for (size_t i = 0; i < schemas.size(); ++i) unite(failing, with_failing_item(values, i, schemas[i]));
      return failing;
    }
    for (Arrays& arrays : values.arrays) {
      arrays.prefix.resize(std::max(arrays.prefix.size(), schemas.size()), arrays.rest);
      for (size_t i = 0; i < schemas.size(); ++i) restrict_set(arrays.prefix[i], schemas[i]);
    }
    return values;
  }

  // Of the arrays that fail, it keeps those whose first such item does.
  Values other_items(Values values, const Use& use) {
    const Json& items = member(use.schema, "items");
    if (use.keyword == "items" && items.is_array()) return leading_items(std::move(values), use);
    const bool is_moot =
        use.keyword == "additionalItems" ? !items.is_array() : use.keyword != "items" && !items.is_null();
    if (is_moot) return companion(std::move(values), use);
    if (use.keyword == "unevaluatedItems") refuse_beside_applicators(use.schema);
    size_t first = parts_.ignores(use.schema, "prefixItems") && !use.schema.contains("$ref")
                       ? 0
                       : member(use.schema, "prefixItems").size();
    if (items.is_array()) first = items.size();
    if (!use.holds) return with_failing_item(std::move(values), first, use.argument);
    for (Arrays& arrays : values.arrays) {
      arrays.prefix.resize(std::max(arrays.prefix.size(), first), arrays.rest);
      for (size_t i = first; i < arrays.prefix.size(); ++i) restrict_set(arrays.prefix[i], use.argument);
      restrict_set(arrays.rest, use.argument);
    }
    return values;
  }

  Values unique_items(Values values, const Use& use) {
    const bool may_repeat = std::ranges::any_of(values.arrays, [](const Arrays& arrays) { return arrays.max > 1; });
    if (use.argument != false && may_repeat) throw Unenforceable("cannot be enforced");
    return companion(std::move(values), use);
  }

  static void refuse_beside_applicators(const Json& schema) {
    for (const char* keyword : {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas"}) {
      if (schema.contains(keyword)) throw Unenforceable(fmt::format("cannot be enforced beside {}", keyword));
    }
  }

  // --- Objects

  Values properties(Values values, const Use& use) {
    const Json& schemas = as_map(use.argument);
    if (!use.holds) {
      Values failing;
      for (const auto& [name, schema] : schemas.items()) unite(failing, with_failing_property(values, name, schema));
      return failing;
    }
    for (Objects& objects : values.objects) {
      for (const auto& [name, schema] : schemas.items()) {
        SetId& set = declare(objects, name).value;
        // Without strict, one malformed property does not cost the others their schemas.
        if (mode_ == Mode::kStrict || schema.is_object() || schema.is_boolean()) restrict_set(set, schema);
      }
      // An inner object with an empty list is free in form, but a tool with one takes no arguments.
      const bool is_list = !schemas.empty() || &use.schema == &parts_.root();
      // Patterns complete the list, unless they are left out.
      if (is_list && !use.schema.contains("patternProperties")) objects.lists_keys = true;
    }
    return values;
  }

  Values required(Values values, const Use& use) { return with_all(std::move(values), use.argument, use.holds); }

  // Applies `schema` to the properties whose names are among `keys`. Of the objects that fail, it keeps those in which
  // a declared property does.
  Values with_keys(Values values, const Language& keys, const Json& schema, bool holds) {
    Values failing;
    for (Objects& objects : values.objects) {
      for (Objects::Property& property : objects.properties) {
        if (!keys->accepts(property.name)) continue;
        if (holds) restrict_set(property.value, schema);
        if (!holds) unite(failing, with_failing_property({.objects = {objects}}, property.name, schema));
      }
      if (!holds) continue;
      for (const Objects::Others& others : std::exchange(objects.others, {})) {
        Objects::Others inside = others;
        Objects::Others outside = others;
        inside.keys.language = paid(both(others.keys.language, keys));
        inside.invited = true;
        restrict_set(inside.value, schema);
        outside.keys.language = paid(without(others.keys.language, keys));
        for (const Objects::Others& part : {inside, outside}) {
          if (part.value != kNoValue && part.keys.language != no_strings()) objects.others.push_back(part);
        }
      }
    }
    return holds ? values : failing;
  }

  Values pattern_properties(Values values, const Use& use) {
    if (mode_ == Mode::kBound) return values;
    Values failing;
    for (const auto& [text, schema] : as_map(use.argument).items()) {
      Values result = with_keys(values, pattern(text, reading(!use.holds), false).language, schema, use.holds);
      if (use.holds)
        values = std::move(result);
      else
        unite(failing, result);
    }
    for (Objects& objects : values.objects) objects.lists_keys = true;
    return use.holds ? values : failing;
  }

  Values other_properties(Values values, const Use& use) {
    const bool has_patterns = use.schema.contains("patternProperties");
    if (mode_ == Mode::kBound && has_patterns) return values;
    if (use.keyword == "unevaluatedProperties") {
      if (use.schema.contains("additionalProperties")) return companion(std::move(values), use);
      refuse_beside_applicators(use.schema);
    }
    std::vector<std::string> names;
    for (const auto& item : member(use.schema, "properties").items()) names.push_back(item.key());
    Language keys = without(all_strings(), paid(words(names)));
    for (const auto& item : member(use.schema, "patternProperties").items())
      keys = paid(without(keys, pattern(item.key(), reading(use.holds), false).language));
    return with_keys(std::move(values), keys, use.argument, use.holds);
  }

  Values property_names(Values values, const Use& use) {
    if (mode_ == Mode::kBound) return values;
    const std::vector<Strings> names = select({.strings = {Strings{}}}, use.argument, use.holds).strings;
    Values failing;
    for (Objects& objects : values.objects) {
      for (Objects::Property& property : objects.properties) {
        const bool is_among =
            std::ranges::any_of(names, [&](const Strings& each) { return each.contains(property.name); });
        if (use.holds && !is_among) property.value = kNoValue;
        if (!use.holds && is_among) unite(failing, with_property({.objects = {objects}}, property.name, true));
      }
      if (!use.holds) continue;
      for (const Objects::Others& others : std::exchange(objects.others, {})) {
        Values keys{.strings = names};
        keys.keep_strings(others.keys);
        budget_.spend(16 * weight(keys));
        for (const Strings& each : keys.strings) objects.others.push_back({each, others.value, others.invited});
      }
    }
    return use.holds ? values : failing;
  }

  Values dependencies(Values values, const Use& use) {
    Values failing;
    for (const auto& [name, needs] : as_map(use.argument).items()) {
      Values present = with_property(values, name, true);
      present = needs.is_array() ? with_all(std::move(present), needs, use.holds)
                                 : select(std::move(present), needs, use.holds);
      if (use.holds) values = with_property(std::move(values), name, false);
      unite(use.holds ? values : failing, present);
    }
    return use.holds ? values : failing;
  }

  Subschemas parts_;
  Mode mode_;
  Budget& budget_;
  int depth_ = 0;
  std::array<bool, kKeywordCount> used_{};
  std::map<SetId, bool> empty_sets_;  // as far as Mode::kBound shows
  std::map<std::tuple<std::string, Reading, bool>, Strings> patterns_;
};

// Every keyword that is enforced, in the order in which they are applied.
const std::array<Reader::Keyword, Reader::kKeywordCount> Reader::kKeywords = std::to_array<Keyword>({
    {"type", kAllTypes, &Reader::type},
    {"const", kAllTypes, &Reader::constants},
    {"enum", kAllTypes, &Reader::constants},
    {"minimum", kNumber, &Reader::bound},
    {"maximum", kNumber, &Reader::bound},
    {"exclusiveMinimum", kNumber, &Reader::bound},
    {"exclusiveMaximum", kNumber, &Reader::bound},
    {"multipleOf", kNumber, &Reader::multiple_of},
    {"maxLength", kString, &Reader::size},
    {"minLength", kString, &Reader::size},
    {"pattern", kString, &Reader::matching},
    {"format", kString, &Reader::format},
    {"minItems", kArray, &Reader::size},
    {"maxItems", kArray, &Reader::size},
    {"prefixItems", kArray, &Reader::leading_items},
    {"items", kArray, &Reader::other_items},
    {"additionalItems", kArray, &Reader::other_items},
    {"unevaluatedItems", kArray, &Reader::other_items},
    {"uniqueItems", kArray, &Reader::unique_items},
    {"minProperties", kObject, &Reader::size},
    {"maxProperties", kObject, &Reader::size},
    {"properties", kObject, &Reader::properties},
    {"$ref", kAllTypes, &Reader::reference},
    {"allOf", kAllTypes, &Reader::all_of},
    {"required", kObject, &Reader::required},
    {"patternProperties", kObject, &Reader::pattern_properties},
    {"additionalProperties", kObject, &Reader::other_properties},
    {"unevaluatedProperties", kObject, &Reader::other_properties},
    {"propertyNames", kObject, &Reader::property_names},
    {"dependentRequired", kObject, &Reader::dependencies},
    {"dependentSchemas", kObject, &Reader::dependencies},
    {"dependencies", kObject, &Reader::dependencies},
    {"anyOf", kAllTypes, &Reader::any_of},
    {"oneOf", kAllTypes, &Reader::one_of},
    {"not", kAllTypes, &Reader::negation},
    {"if", kAllTypes, &Reader::conditional},
    {"then", kAllTypes, &Reader::companion},
    {"else", kAllTypes, &Reader::companion},
});

}  // namespace

Budget::Budget() : deadline_(thread_seconds() + kMaxSeconds) {}

void Budget::spend(size_t steps) {
  const bool looks = (steps_ + steps) / kStepsPerLook != steps_ / kStepsPerLook;
  steps_ += steps;
  if (steps_ > kMaxSteps || (looks && thread_seconds() > deadline_)) throw Overspent();
}

Schema read_schema(const Json& json, bool strict, unsigned types, Budget& budget) {
  Reader reader(json, strict ? Mode::kStrict : Mode::kLenient, budget);
  Schema schema = reader.read(types);
  if (schema.height(schema.root()) != kUnlimited) return schema;
  if (!strict) return read_schema(true, false, types, budget);
  fail<BadRequest>("Tandem can write no {} that passes {}", types == kObject ? "object" : "value",
                   reader.keywords_used());
}

}  // namespace tandem::schema
