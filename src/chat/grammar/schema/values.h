#pragma once

// Sets of JSON values, which is what a schema comes to once its keywords are combined.

#include <cstdint>
#include <string>
#include <vector>

#include "chat/grammar/schema/automaton.h"

namespace tandem::schema {

// The index of a set in its Schema.
using SetId = int;
inline constexpr SetId kAnyValue = 0;
inline constexpr SetId kNoValue = 1;

struct Arrays {
  std::vector<SetId> prefix;
  SetId rest = kAnyValue;
  int min = 0;
  int max = kUnlimited;

  [[nodiscard]] SetId item(size_t index) const { return index < prefix.size() ? prefix[index] : rest; }
  bool operator==(const Arrays&) const = default;
};

struct Objects {
  struct Property {
    std::string name;
    SetId value = kAnyValue;
    bool required = false;

    bool operator==(const Property&) const = default;
  };
  // Keys that are not among the properties.
  struct Others {
    Strings keys;
    SetId value = kAnyValue;
    bool invited = false;  // additionalProperties or patternProperties speaks of them

    bool operator==(const Others&) const = default;
  };

  std::vector<Property> properties;
  std::vector<Others> others{{}};
  int min = 0;
  int max = kUnlimited;
  bool lists_keys = false;  // so other keys are written only if they are invited, or needed to reach `min`

  // Adds it if it is new, with the values that it had as one of the others.
  Property& declare(const std::string& name);
  bool operator==(const Objects&) const = default;
};

enum Type : uint8_t {
  kNull = 1,
  kTrue = 2,
  kFalse = 4,
  kBoolean = kTrue | kFalse,
  kNumber = 8,
  kString = 16,
  kArray = 32,
  kObject = 64,
  kAllTypes = 127
};

// The union of its members.
struct Values {
  unsigned literals = 0;  // of kNull, kTrue and kFalse
  Language numerals = no_strings();
  std::vector<Strings> strings;
  std::vector<Arrays> arrays;
  std::vector<Objects> objects;

  static Values all();

  [[nodiscard]] Values only(unsigned types) const;
  [[nodiscard]] bool has_scalars() const { return literals != 0 || numerals != no_strings() || !strings.empty(); }
  [[nodiscard]] bool empty() const { return !has_scalars() && arrays.empty() && objects.empty(); }

  // Throws Unenforceable if there are too many alternatives.
  void add(const Values& other);
  // These leave values of other types as they are.
  void keep_strings(const Strings& allowed);
  void drop_strings(const Language& dropped);
  void limit_size(Type type, int min, int max);
};

// Sets that refer to each other. Nothing in them leads to a dead end.
class Schema {
 public:
  Schema(std::vector<Values> sets, SetId root);

  [[nodiscard]] SetId root() const { return root_; }
  [[nodiscard]] const Values& operator[](SetId set) const { return sets_[set]; }

  // How deeply the shallowest value is nested, or kUnlimited if there is none.
  [[nodiscard]] int height(SetId set) const { return heights_[set]; }
  [[nodiscard]] int height(const Arrays& arrays) const;
  [[nodiscard]] int height(const Objects& objects) const;

 private:
  void measure();
  void prune(Values& values) const;

  std::vector<Values> sets_;
  std::vector<int> heights_;
  SetId root_;
};

}  // namespace tandem::schema
