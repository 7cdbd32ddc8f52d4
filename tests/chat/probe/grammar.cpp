// Lets the Python tests write under a grammar's masks with no model, and parses what they wrote. The arguments are a
// tokenizer and its end token. Each input line is a JSON request, answered by one line of JSON.

#include "chat/grammar/grammar.h"

#include <algorithm>
#include <ctime>
#include <exception>
#include <iostream>
#include <map>
#include <random>
#include <string>

#include "base/error.h"
#include "chat/parsers/answer_parser.h"
#include "chat/templates/conversation.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;

double processor_seconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

bool is_allowed(const TokenMask& mask, size_t token) { return (mask[token / 32] >> token % 32 & 1) != 0; }

class GrammarProbe {
 public:
  GrammarProbe(const std::string& tokenizer, int32_t end_token)
      : tokenizer_(Tokenizer::load(tokenizer)), end_token_(end_token) {}

  // A request has a `schema` or a `regex`, or `tools` and their `markup`, or both. It then either follows `texts`, or
  // draws `samples` by the tokens' `weights`.
  Json run(const Json& request) {
    const std::string name = request.value("markup", "none");
    markup_ = choose_markup(nullptr, nullptr, request.value("reasons", false) ? "qwen3" : "none", name);
    start_ = markup_.reasoning ? ReasoningStart::kInside : ReasoningStart::kOver;
    tools_ = member(request, "tools");
    const std::vector<int32_t> markers = markup_.tokens(tokenizer_);
    const GrammarVocabulary& vocabulary =
        vocabularies_.try_emplace(markers, tokenizer_, tokenizer_.vocab_size(), markers, std::vector{end_token_})
            .first->second;

    const double start = processor_seconds();
    const Grammar grammar =
        vocabulary.compile({answer_grammar::after_reasoning(markup_.reasoning, start_, format_of(request))});
    Json result{{"seconds", processor_seconds() - start}, {"outputs", Json::array()}};
    for (const Json& text : member(request, "texts")) result["outputs"].push_back(follow(grammar, text));
    std::mt19937 random(request.value("seed", 0));
    const auto weights = request.value("weights", std::vector<double>());
    for (int i = request.value("samples", 0); i > 0; --i) result["outputs"].push_back(sample(grammar, weights, random));
    return result;
  }

 private:
  static constexpr int kMostTokens = 500;

  [[nodiscard]] Json format_of(const Json& request) const {
    Json text;
    if (request.contains("schema")) text = answer_grammar::schema(request["schema"], request.value("strict", true));
    if (request.contains("regex")) text = answer_grammar::regex(text_member(request, "regex"));
    if (markup_.calls == nullptr) return text;
    Json calls = answer_grammar::calls(*markup_.calls, tools_, request.value("parallel", false));
    if (!text.is_null()) return answer_grammar::either(std::move(text), std::move(calls));
    return request.value("forced", true) ? calls : answer_grammar::text_then_maybe(std::move(calls));
  }

  // `choose(mask)` gives the next token, or a negative number to give up.
  template <class Choose>
  Json write(const Grammar& grammar, const Choose& choose) const {
    Grammar::Cursor cursor(grammar);
    TokenMask mask = grammar.first_mask();
    std::string text;
    Json seconds = Json::array();
    int32_t token = choose(mask);
    for (; token >= 0 && token != end_token_; token = choose(mask)) {
      text += tokenizer_.bytes(token);
      const double start = processor_seconds();
      try {
        cursor.accept(token);
        cursor.fill(mask);
      } catch (const BadRequest&) {
        return {{"text", text}, {"ending", "dead end"}};
      }
      seconds.push_back(processor_seconds() - start);
    }
    Json output{{"text", text}, {"ending", token == end_token_ ? "stop" : "cut"}, {"seconds", std::move(seconds)}};
    if (token == end_token_) parse(text, output);
    return output;
  }

  [[nodiscard]] Json follow(const Grammar& grammar, const std::string& text) const {
    std::vector<int32_t> tokens = tokenizer_.encode(text, false);
    tokens.push_back(end_token_);
    size_t next = 0;
    return write(grammar, [&](const TokenMask& mask) { return is_allowed(mask, tokens[next]) ? tokens[next++] : -1; });
  }

  Json sample(const Grammar& grammar, const std::vector<double>& weights, std::mt19937& random) const {
    int count = 0;
    std::vector<double> sums(weights.size());
    return write(grammar, [&](const TokenMask& mask) {
      double sum = 0;
      for (size_t token = 0; token < weights.size(); ++token)
        sums[token] = sum += is_allowed(mask, token) ? weights[token] : 0;
      const double point = std::uniform_real_distribution<>(0, sum)(random);
      return ++count > kMostTokens ? -1 : static_cast<int32_t>(std::ranges::upper_bound(sums, point) - sums.begin());
    });
  }

  void parse(const std::string& text, Json& output) const {
    AnswerParser parser({markup_.reasoning, start_, markup_.calls, std::make_shared<ToolTypes>(tools_), true});
    parser.push(text);
    parser.finish();
    std::string content;
    output["calls"] = Json::array();
    for (const AnswerPart& part : parser.answer()) {
      if (part.kind == AnswerPart::kText) content += part.text;
      if (part.kind == AnswerPart::kCall && part.state == AnswerPart::kComplete)
        output["calls"].push_back(Json::array({part.name, part.text}));
    }
    output["content"] = content;
  }

  Tokenizer tokenizer_;
  int32_t end_token_;
  std::map<std::vector<int32_t>, GrammarVocabulary> vocabularies_;  // by their markers
  Markup markup_;
  ReasoningStart start_ = ReasoningStart::kOver;
  Json tools_;
};

void answer_requests(GrammarProbe& probe) {
  for (std::string line; std::getline(std::cin, line);) {
    Json answer;
    try {
      answer = probe.run(Json::parse(line));
    } catch (const BadRequest& error) {
      answer = {{"refused", error.what()}};
    }
    std::cout << answer.dump(-1, ' ', false, Json::error_handler_t::replace) << '\n' << std::flush;
  }
}

}  // namespace
}  // namespace tandem

int main(int argc, char** argv) {
  try {
    tandem::ensure(argc == 3, "a tokenizer and its end token are given");
    std::ios::sync_with_stdio(false);
    tandem::GrammarProbe probe(argv[1], std::stoi(argv[2]));
    tandem::answer_requests(probe);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
