#include "chat/grammar/answer_grammar.h"

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "chat/grammar/call_grammar.h"
#include "chat/grammar/schema/json_program.h"
#include "chat/parsers/argument_types.h"

namespace tandem::answer_grammar {
namespace {

using schema::Guard;
using schema::Op;
using schema::OpId;
using schema::Program;

constexpr size_t kMaxGrammarBytes = size_t{1} << 20;
constexpr int kMaxAnswerNesting = 128;
constexpr int kMostNewlines = 3;

// How an output starts.
struct Opening {
  ReasoningStart start;
  bool has_margins;  // newlines around the reasoning, which the parser drops again
};

std::string dump_format(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

std::string structural_tag(const Opening& opening, Json format) {
  const auto fixed = [](std::string_view text) { return Json{{"type", "const_string"}, {"value", text}}; };
  const auto sequence = [](const std::vector<Json>& parts) { return Json{{"type", "sequence"}, {"elements", parts}}; };
  const Json margin =
      opening.has_margins ? Json{{"type", "regex"}, {"pattern", fmt::format("\\n{{0,{}}}", kMostNewlines)}} : fixed("");
  const Json rest =
      sequence({{{"type", "any_text"}, {"excludes", Json::array({kReasoningClose})}}, fixed(kReasoningClose)});
  Json reasoning = opening.start == ReasoningStart::kInside ? rest : fixed("");
  if (opening.start == ReasoningStart::kMayOpen)
    reasoning = {{"type", "optional"}, {"content", sequence({margin, fixed(kReasoningOpen), rest})}};
  return dump_format({{"type", "structural_tag"}, {"format", sequence({reasoning, margin, std::move(format)})}});
}

OpId after_newlines(Program& program, OpId next) {
  OpId start = next;
  for (int i = 0; i < kMostNewlines; ++i) start = program.fork({next, program.literal("\n", start)});
  return start;
}

OpId reasoning_until(Program& program, std::vector<std::string_view> excluded, OpId next) {
  excluded.push_back(kReasoningClose);
  return program.text({}, Guard::of(excluded), next);
}

// `reasoning` is the rest of it, up to and with `answer`.
void begin(Program& program, const Opening& opening, OpId reasoning, OpId answer) {
  if (opening.start != ReasoningStart::kMayOpen)
    return program.finish(opening.start == ReasoningStart::kInside ? reasoning : answer);
  const OpId open = program.literal(kReasoningOpen, reasoning);
  program.finish(program.fork({answer, opening.has_margins ? after_newlines(program, open) : open}));
}

class AnswerProgram {
 public:
  AnswerProgram(const Opening& opening, const Json& format) : opening_(opening), format_(format) {
    if (!format.contains("calls")) return;
    markup_ = &*std::ranges::find(call_markups(), format["calls"]["markup"].get<std::string>(), &CallMarkup::names);
    openers_ = call_openers(*markup_);
  }

  // Those of the reasoning are not among them.
  [[nodiscard]] std::string markers() const {
    if (markup_ == nullptr) return "";
    return fmt::format("{}{}{}{}{}{}{}{}", markup_->block_open, markup_->block_close, markup_->call_open,
                       markup_->name_close, markup_->call_close, markup_->key_open, markup_->key_close,
                       markup_->value_close);
  }

  // Of all but a regex or EBNF.
  std::shared_ptr<const Program> whole() {
    const auto shared = std::make_shared<Program>(markup_ != nullptr ? kMaxArgumentNesting : kMaxAnswerNesting);
    Program& program = *shared;
    const OpId end = program.add({Op::kEnd});
    const OpId answer = program.fork();
    // As for the parser, the first closer ends the reasoning, even inside what looked like a call.
    const OpId close = program.literal(kReasoningClose, program.add({Op::kCommit, answer}));
    const OpId reasoning = program.fork();
    if (format_.contains("schema")) program.add_branch(answer, after_margin(program, json_value(program, end)));
    if (markup_ != nullptr) {
      const Json& calls = format_["calls"];
      const OpId call = program.call(add_calls(program, *markup_, calls["tools"], calls["parallel"], budget_), 0, end);
      if (format_.contains("free")) {
        program.add_branch(answer, program.text({}, Guard::of(openers_), program.fork({call, end})));
      } else {
        program.add_branch(answer, markup_->lead.empty() ? after_margin(program, call) : after_newlines(program, call));
      }
      // Some models call a tool without ending their reasoning.
      program.add_branch(reasoning, reasoning_until(program, openers_, call));
    }
    program.add_branch(reasoning, reasoning_until(program, {}, close));
    begin(program, opening_, reasoning, answer);
    return shared;
  }

  // Any answer that starts no call.
  std::shared_ptr<const Program> without_calls() const {
    const auto program = std::make_shared<Program>(0);
    const OpId answer = program->text({}, Guard::of(openers_), program->add({Op::kEnd}));
    begin(*program, opening_, reasoning_until(*program, {}, program->literal(kReasoningClose, answer)), answer);
    return program;
  }

 private:
  OpId after_margin(Program& program, OpId next) const {
    return opening_.has_margins ? after_newlines(program, next) : next;
  }

  OpId json_value(Program& program, OpId next) try {
    const bool strict = format_["strict"];
    const schema::Schema values = schema::read_schema(format_["schema"], strict, schema::kAllTypes, budget_);
    if (values.height(values.root()) > program.max_depth())
      fail<BadRequest>(R"("required" nests the value too deeply)");
    // As with OpenAI, a strict schema can make a model give its reasons before its verdict.
    return schema::JsonProgram(program, values, {Guard::of(openers_), strict}).value(values[values.root()], next);
  } catch (const BadRequest& problem) {
    fail<BadRequest>("In the JSON schema, {}", problem.what());
  }

  Opening opening_;
  const Json& format_;
  const CallMarkup* markup_ = nullptr;
  std::vector<std::string_view> openers_;
  schema::Budget budget_;
};

}  // namespace

Json schema(Json json_schema, bool strict) { return {{"schema", std::move(json_schema)}, {"strict", strict}}; }
Json any_object() { return schema({{"type", "object"}}, true); }
Json regex(std::string_view pattern) { return {{"xgrammar", {{"type", "regex"}, {"pattern", pattern}}}}; }
Json ebnf(std::string_view rules) { return {{"xgrammar", {{"type", "grammar"}, {"grammar", rules}}}}; }

Json calls(const CallMarkup& markup, Json tools, bool parallel) {
  return {{"calls", {{"markup", markup.names}, {"tools", std::move(tools)}, {"parallel", parallel}}}};
}

Json text_then_maybe(Json calls) { return either({{"free", true}}, std::move(calls)); }

Json either(Json text, Json calls) {
  text["calls"] = std::move(calls["calls"]);
  return text;
}

Rules after_reasoning(const std::optional<ReasoningMarkup>& markup, ReasoningStart start, Json format) {
  const Opening opening{start, markup && markup->trims_newlines};
  Rules rules{fmt::format("{} {} {} {}", markup.has_value(), static_cast<int>(start), opening.has_margins,
                          dump_format(format))};
  if (rules.size() > kMaxGrammarBytes)
    fail<BadRequest>("The grammar or schemas take {} bytes, and the limit is {}", rules.size(), kMaxGrammarBytes);
  AnswerProgram builder(opening, format);
  rules.markers =
      markup ? fmt::format("{}{}{}", kReasoningOpen, kReasoningClose, builder.markers()) : builder.markers();
  if (format.contains("schema") || format.contains("calls")) rules.program = builder.whole();
  if (!format.contains("xgrammar")) return rules;
  if (format.contains("calls")) rules.fence = builder.without_calls();
  rules.xgrammar_tag = structural_tag(opening, std::move(format["xgrammar"]));
  return rules;
}

}  // namespace tandem::answer_grammar
