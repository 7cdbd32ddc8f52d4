#include "chat/grammar/schema/values.h"

#include <algorithm>
#include <utility>

#include "chat/grammar/schema/numerals.h"

namespace tandem::schema {
namespace {

constexpr size_t kMaxAlternatives = 512;
// No value is written that is nested deeper.
constexpr int kMaxHeight = 128;

template <class Alternative>
void add_alternatives(std::vector<Alternative>& own, const std::vector<Alternative>& more) {
  for (const Alternative& alternative : more) {
    if (std::ranges::find(own, alternative) == own.end()) own.push_back(alternative);
  }
  if (own.size() > kMaxAlternatives) throw Unenforceable("has too many alternatives to enforce");
}

template <class Alternative>
void limit_sizes(std::vector<Alternative>& alternatives, int min, int max) {
  for (Alternative& alternative : alternatives) {
    alternative.min = std::max(alternative.min, min);
    alternative.max = std::min(alternative.max, max);
  }
  std::erase_if(alternatives, [](const Alternative& alternative) { return alternative.min > alternative.max; });
}

void drop_empty(std::vector<Strings>& alternatives) {
  std::erase_if(alternatives, [](const Strings& strings) { return Lengths(strings).is_empty(); });
}

int around(int height) { return height < kMaxHeight ? height + 1 : kUnlimited; }

}  // namespace

Objects::Property& Objects::declare(const std::string& name) {
  if (const auto known = std::ranges::find(properties, name, &Property::name); known != properties.end()) return *known;
  const auto other = std::ranges::find_if(others, [&](const Others& each) { return each.keys.contains(name); });
  return properties.emplace_back(Property{name, other == others.end() ? kNoValue : other->value});
}

Values Values::all() { return {kNull | kBoolean, all_numerals(), {Strings{}}, {Arrays{}}, {Objects{}}}; }

Values Values::only(unsigned types) const {
  Values kept{.literals = literals & types};
  if ((types & kNumber) != 0) kept.numerals = numerals;
  if ((types & kString) != 0) kept.strings = strings;
  if ((types & kArray) != 0) kept.arrays = arrays;
  if ((types & kObject) != 0) kept.objects = objects;
  return kept;
}

void Values::add(const Values& other) {
  literals |= other.literals;
  numerals = either(numerals, other.numerals);
  for (const Strings& more : other.strings) {
    const auto alike =
        std::ranges::find_if(strings, [&](const Strings& own) { return own.min == more.min && own.max == more.max; });
    if (alike == strings.end()) {
      add_alternatives(strings, {more});
    } else {
      alike->language = either(alike->language, more.language);
    }
  }
  add_alternatives(arrays, other.arrays);
  add_alternatives(objects, other.objects);
}

void Values::keep_strings(const Strings& allowed) {
  for (Strings& own : strings) own.language = both(own.language, allowed.language);
  limit_size(kString, allowed.min, allowed.max);
}

void Values::drop_strings(const Language& dropped) {
  for (Strings& own : strings) own.language = without(own.language, dropped);
  drop_empty(strings);
}

void Values::limit_size(Type type, int min, int max) {
  if (type == kArray) limit_sizes(arrays, min, max);
  if (type == kObject) limit_sizes(objects, min, max);
  if (type != kString) return;
  limit_sizes(strings, min, max);
  drop_empty(strings);
}

Schema::Schema(std::vector<Values> sets, SetId root)
    : sets_(std::move(sets)), heights_(sets_.size(), kUnlimited), root_(root) {
  measure();
  for (Values& values : sets_) prune(values);
}

int Schema::height(const Arrays& arrays) const {
  int deepest = 0;
  for (size_t i = 0; std::cmp_less(i, arrays.min) && i <= arrays.prefix.size(); ++i)
    deepest = std::max(deepest, heights_[arrays.item(i)]);
  return around(deepest);
}

int Schema::height(const Objects& objects) const {
  int deepest = 0;
  int required = 0;
  std::vector<int> optional;
  for (const Objects::Property& property : objects.properties) {
    if (property.required) {
      deepest = std::max(deepest, heights_[property.value]);
      ++required;
    } else {
      optional.push_back(heights_[property.value]);
    }
  }
  if (required > objects.max) return kUnlimited;
  if (required >= objects.min) return around(deepest);
  std::ranges::sort(optional);
  const size_t more = objects.min - required;
  int filler = more <= optional.size() ? optional[more - 1] : kUnlimited;
  for (const Objects::Others& others : objects.others) filler = std::min(filler, heights_[others.value]);
  return around(std::max(deepest, filler));
}

// A least fixed point, so that a set whose every value must hold another of its own comes out empty.
void Schema::measure() {
  for (bool changed = true; std::exchange(changed, false);) {
    for (size_t set = sets_.size(); set-- > 0;) {
      int least = sets_[set].has_scalars() ? 0 : kUnlimited;
      for (const Arrays& arrays : sets_[set].arrays) least = std::min(least, height(arrays));
      for (const Objects& objects : sets_[set].objects) least = std::min(least, height(objects));
      changed = std::exchange(heights_[set], least) != least || changed;
    }
  }
}

void Schema::prune(Values& values) const {
  const auto is_empty = [&](const auto& alternative) { return height(alternative) == kUnlimited; };
  const auto has_no_value = [&](const auto& member) { return heights_[member.value] == kUnlimited; };
  std::erase_if(values.arrays, is_empty);
  std::erase_if(values.objects, is_empty);
  for (Objects& objects : values.objects) {
    std::erase_if(objects.properties, has_no_value);
    std::erase_if(objects.others, has_no_value);
    if (objects.lists_keys && std::cmp_greater_equal(objects.properties.size(), objects.min))
      std::erase_if(objects.others, [](const Objects::Others& others) { return !others.invited; });
  }
}

}  // namespace tandem::schema
