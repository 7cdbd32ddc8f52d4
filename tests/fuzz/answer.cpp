// A model's output, through every markup's parser, whole and byte by byte.

#include <numeric>

#include "base/error.h"
#include "fuzz/target.h"
#include "support/answers.h"
#include "tokenizer/utf8.h"

void fuzz(std::string_view input) {
  using namespace tandem;
  std::vector<size_t> cuts(input.size());
  std::iota(cuts.begin(), cuts.end(), 0);
  for (const CallMarkup& markup : call_markups()) {
    auto options = test::parser_options(markup, static_cast<ReasoningStart>(input.size() % 3), input.size() % 2 == 0);
    options.constrained = input.size() % 7 == 0;
    const bool ends_turn = input.size() % 5 != 0;
    const Answer whole = test::parse_answer(options, input, {}, ends_turn);
    ensure(whole == test::parse_answer(options, input, cuts, ends_turn), "cuts change nothing");
    for (const AnswerPart& part : whole) {
      if (part.kind != AnswerPart::kCall || !utf8::is_valid(input)) continue;
      ensure(
          part.state != AnswerPart::kOpen && nlohmann::json::accept(part.text) == (part.state == AnswerPart::kComplete),
          "arguments are valid just where the call is complete");
    }
  }
}
