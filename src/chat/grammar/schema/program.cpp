#include "chat/grammar/schema/program.h"

#include <algorithm>

#include "base/error.h"

namespace tandem::schema {
namespace {

constexpr size_t kMaxProgramBytes = size_t{128} << 20;
// Enough for indentation. Without a limit, a model that would rather say something else says spaces for ever.
constexpr int kMostWhiteSpace = 32;

}  // namespace

TextRule text_rule(const Strings& strings, bool is_json, const Guard* guard) {
  return {{strings.language, is_json, guard}, Lengths(strings), strings.min > 0 || strings.max != kUnlimited};
}

OpId Program::add(Op op) {
  bytes_ += sizeof(Op);
  for (const Op::Word& word : op.words) bytes_ += sizeof(word) + word.text.size();
  if (bytes_ > kMaxProgramBytes) fail<BadRequest>("The request's schemas are too large or too complex");
  ops_.push_back(std::move(op));
  return static_cast<OpId>(ops_.size()) - 1;
}

OpId Program::literal(std::string_view text, OpId next) {
  return text.empty() ? next : one_of({{std::string(text), next}});
}

OpId Program::one_of(std::vector<Op::Word> words, const KeyRules* keys) {
  std::ranges::sort(words, {}, &Op::Word::text);
  return add({.kind = Op::kWords, .words = std::move(words), .keys = keys});
}

OpId Program::text(TextRule rule, OpId next) {
  if (rule.lengths.is_empty()) return fork();
  bytes_ += sizeof(rule) + rule.lengths.size() * sizeof(int);
  if (rule.spelling.language != all_strings())
    bytes_ += rule.spelling.language->edge_count() * 4 * sizeof(Automaton::Edge);
  return add({.kind = Op::kText, .next = next, .text = &text_rules_.emplace_back(std::move(rule))});
}

OpId Program::text(const Strings& strings, const Guard* guard, OpId next) {
  return text(text_rule(strings, false, guard), next);
}

OpId Program::space(OpId next) { return add({Op::kSpace, next, kMostWhiteSpace}); }

OpId Program::fork(std::vector<OpId> branches) { return add({.kind = Op::kFork, .branches = std::move(branches)}); }

OpId Program::call(OpId callee, int levels, OpId next) { return add({Op::kCall, next, levels, {callee}}); }

void Program::finish(OpId start) {
  start_ = start;
  std::vector<bool> known(ops_.size());
  for (size_t id = 0; id < ops_.size(); ++id) find_first(static_cast<OpId>(id), known);
}

const Symbols& Program::find_first(OpId id, std::vector<bool>& known) {
  Op& op = ops_[id];
  if (known[id]) return op.first;
  known[id] = true;
  bool may_read_nothing = op.next >= 0 && op.kind != Op::kCall;
  for (const Op::Word& word : op.words) op.first.set(static_cast<uint8_t>(word.text[0]));
  for (const OpId branch : op.branches) op.first |= find_first(branch, known);
  if (op.kind == Op::kEnd) op.first.set(kEndSymbol);
  if (op.kind == Op::kReturn) op.first.set();
  if (op.kind == Op::kSpace) op.first.set(' ').set('\n').set('\t').set('\r');
  if (op.kind == Op::kText) {
    const Automaton::State& start = op.text->spelling.language->states[0];
    for (const Automaton::Edge& edge : start.edges) {
      for (char32_t code = std::min(edge.first, U'\x80'); code <= (edge.last < 0x80 ? edge.last : 0xFF); ++code)
        op.first.set(code);
    }
    if (op.text->spelling.is_json) op.first.set('\\');
    may_read_nothing = start.accepts;
  }
  if (may_read_nothing) op.first |= find_first(op.next, known);
  return op.first;
}

}  // namespace tandem::schema
