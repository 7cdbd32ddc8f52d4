#pragma once

// Every format's type, and the ways from a tag to its type.

#include <array>

#include "formats/codebook_formats.h"

namespace tandem {

template <class... Formats>
struct FormatList {
  // make(SomeFormat{}) for each, to be indexed by tag.
  template <class Make>
  static constexpr auto table(Make make) {
    return std::array{make(Formats{})...};
  }

  template <class Visitor>
  TANDEM_INLINE static void visit(Format format, const Visitor& visitor) {
    static_assert(sizeof...(Formats) == kFormatCount);
    int tag = 0;
    ((tag++ == static_cast<int>(format) ? visitor(Formats{}) : void()), ...);
  }
};

using AllFormats =
    FormatList<Bf16Format, F16Format, F32Format, Fp8Format, Fp8RowsFormat, Mxfp8Format, Mxfp4Format, Nvfp4Format,
               Int4Format, Int4RowsFormat, Int8RowsFormat, Q40Format, Q41Format, Q50Format, Q51Format, Q80Format,
               Q2KFormat, Q3KFormat, Q4KFormat, Q5KFormat, Q6KFormat, Iq1SFormat, Iq1MFormat, Iq2XxsFormat, Iq2XsFormat,
               Iq2SFormat, Iq3XxsFormat, Iq3SFormat, Iq4NlFormat, Iq4XsFormat>;

}  // namespace tandem
