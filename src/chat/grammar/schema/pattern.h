#pragma once

// The strings that a schema's `pattern` or `format` allows.

#include <cstdint>
#include <string_view>

#include "chat/grammar/schema/automaton.h"

namespace tandem::schema {

// Validators disagree about \d, \w, \s, the dot and $. The standard is ECMAScript's.
enum class Reading : uint8_t {
  kNarrow,  // what matches in both ECMAScript and Python
  kStandard,
  kWide,  // what matches in either
};

// A pattern matches anywhere, unless it has anchors. Throws Unenforceable for back references, word boundaries,
// Unicode properties, flags, and lookarounds other than lookaheads right after a leading ^.
Language pattern_language(std::string_view pattern, Reading reading);
// The same, but the bounds of a pattern such as ^[a-z]{1,500}$ become bounds on the length, which need no states.
Strings pattern_strings(std::string_view pattern, Reading reading);

// The usual spellings of a format. A name that the standard does not define allows every string.
Strings format_strings(std::string_view name);

}  // namespace tandem::schema
