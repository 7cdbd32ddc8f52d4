#pragma once

namespace tandem {

// On its way to the tokenizer, a prompt carries this byte before each character of a client's text that could start a
// marker (see markers.h). UTF-8 has no such byte, so a client cannot send it. Whatever escapes text must pass it on.
inline constexpr char kQuoteMark = '\xFF';

}  // namespace tandem
