#include "chat/grammar/schema/machine.h"

#include <algorithm>
#include <functional>
#include <span>

#include "base/error.h"

namespace tandem::schema {
namespace {

// In place of a symbol: threads go on to the next operations that read one.
constexpr int kNoSymbol = -1;
// Each thread leads to valid outputs on its own, so the rest can be dropped between tokens.
constexpr size_t kKeptThreads = 1024;
constexpr size_t kMaxThreads = 64 * kKeptThreads;
constexpr int kKeyBits = 64;

void drop_copies(Machine::Threads& threads) {
  if (threads.size() > kMaxThreads) fail<BadRequest>("its alternatives overlap too much");
  std::sort(threads.begin(), threads.end());
  threads.erase(std::unique(threads.begin(), threads.end()), threads.end());
}

}  // namespace

Machine::Machine(const Program& program) : program_(program) { settle({{.op = program.start()}}); }

void Machine::accept(std::string_view bytes) {
  Threads next;
  for (const uint8_t byte : bytes) {
    step(threads_, byte, next);
    const auto commits = [&](const Thread& thread) { return program_[thread.op].kind == Op::kCommit; };
    if (std::ranges::any_of(next, commits)) std::erase_if(next, std::not_fn(commits));
    settle(next);
  }
  threads_.resize(std::min(threads_.size(), kKeptThreads));
}

bool Machine::can_end() {
  const Trial trial(*this);
  Threads ended;
  step(threads_, kEndSymbol, ended);
  return !ended.empty();
}

void Machine::step(const Threads& threads, int symbol, Threads& next) {
  next.clear();
  for (const Thread& thread : threads) run(thread, symbol, next);
  if (next.size() > 4) drop_copies(next);
}

void Machine::settle(const Threads& threads) {
  step(threads, kNoSymbol, threads_);
  drop_copies(threads_);
}

void Machine::enter(const Thread& thread, OpId op, int symbol, Threads& out) {
  if (symbol == kNoSymbol || program_[op].first[symbol]) run({op, thread.after_newline, {}, thread.frame}, symbol, out);
}

void Machine::run(const Thread& thread, int symbol, Threads& out) {
  const Op& op = program_[thread.op];
  if (symbol == kNoSymbol && op.kind <= Op::kEnd) {
    out.push_back(thread);
    return;
  }
  switch (op.kind) {
    case Op::kWords:
      return read_words(thread, op, symbol, out);
    case Op::kText:
      return read_text(thread, op, symbol, out);
    case Op::kSpace:
      if (is_json_space(symbol) && thread.progress.count < op.number) ++out.emplace_back(thread).progress.count;
      return enter(thread, op.next, symbol, out);
    case Op::kEnd:
      if (symbol == kEndSymbol) out.push_back(thread);
      return;
    case Op::kFork:
      for (const OpId branch : op.branches) enter(thread, branch, symbol, out);
      return;
    case Op::kCall:
      callers_.push_back({op.next, thread.frame});
      return enter(
          {.frame = {.depth = thread.frame.depth + op.number, .caller = static_cast<int>(callers_.size()) - 1}},
          op.branches[0], symbol, out);
    case Op::kReturn:
      return enter({.frame = callers_[thread.frame.caller].frame}, callers_[thread.frame.caller].next, symbol, out);
    case Op::kCommit:
      return enter(thread, op.next, symbol, out);
    case Op::kCount: {
      Thread counted = thread;
      ++counted.frame.count;
      return enter(counted, op.next, symbol, out);
    }
    default:
      if (passes(thread, op)) enter(thread, op.next, symbol, out);
  }
}

void Machine::read_words(const Thread& thread, const Op& op, int symbol, Threads& out) {
  const auto offset = static_cast<size_t>(thread.progress.count);
  const auto byte_of = [&](const Op::Word& word) -> int { return static_cast<uint8_t>(word.text[offset]); };
  const auto is_allowed = [&](const Op::Word& word) {
    return word.key < 0 || takes_key(thread.frame, *op.keys, word.key);
  };
  const std::span candidates(op.words.begin() + thread.progress.words_before,
                             op.words.end() - thread.progress.words_after);
  if (candidates.empty() || symbol < byte_of(candidates.front()) || symbol > byte_of(candidates.back())) return;

  auto matches = std::ranges::equal_range(candidates, symbol, {}, byte_of);
  for (; !matches.empty() && matches.front().text.size() == offset + 1; matches.advance(1)) {
    const Op::Word& word = matches.front();
    if (!is_allowed(word)) continue;
    Frame& frame = out.emplace_back(Thread{.op = word.next, .frame = thread.frame}).frame;
    if (word.key < 0) continue;
    ++frame.count;
    if (op.keys->keys[word.key].place >= 0) ++frame.required;
    if (word.key < kKeyBits) {
      frame.first_keys |= uint64_t{1} << word.key;
    } else {
      link_key(frame, word.key);
    }
  }
  if (std::ranges::none_of(matches, is_allowed)) return;
  Progress& progress = out.emplace_back(thread).progress;
  ++progress.count;
  progress.words_before += static_cast<int>(matches.begin() - candidates.begin());
  progress.words_after += static_cast<int>(candidates.end() - matches.end());
}

void Machine::read_text(const Thread& thread, const Op& op, int symbol, Threads& out) {
  const TextRule& rule = *op.text;
  const Progress& progress = thread.progress;
  const auto is_open = [&](int state) {
    return !rule.is_bounded || rule.lengths.can_finish(state, progress.count + 1);
  };
  if (Place place = progress.place; symbol != kEndSymbol && rule.spelling.read(place, symbol, is_open)) {
    Thread& next = out.emplace_back(thread);
    if (place.mode == Place::kBetween) {
      // What no rule needs is not kept, so that the thread stays the same, and its mask with it.
      if (rule.is_bounded) ++next.progress.count;
      if (rule.is_key) next.progress.hash = (progress.hash + place.code + 1) * 0x9E3779B97F4A7C15;
      next.after_newline = rule.notes_newline && place.code == '\n';
      place.code = 0;
    }
    next.progress.place = place;
  }

  if (!program_[op.next].first[symbol] || progress.place.mode != Place::kBetween) return;
  if (!rule.spelling.language->states[progress.place.state].accepts || progress.count < rule.lengths.min()) return;
  Thread done = thread;
  if (const uint64_t key = progress.hash | uint64_t{1} << 63; rule.is_key && !has_linked_key(thread.frame, key)) {
    ++done.frame.count;
    link_key(done.frame, key);
  } else if (rule.is_key && rule.spelling.reaches(progress.place.state, {0, kLastCode}, is_open)) {
    return;  // A key may be repeated only if it could not be made longer.
  }
  enter(done, op.next, symbol, out);
}

bool Machine::passes(const Thread& thread, const Op& op) const {
  const Frame& frame = thread.frame;
  switch (op.kind) {
    case Op::kCountBelow:
      return frame.count < op.number;
    case Op::kCountAtLeast:
      return frame.count >= op.number;
    case Op::kRoomFor:
      return has_room(frame, op.number);
    case Op::kKeysComplete:
      return frame.required == op.keys->required && frame.count >= op.keys->min;
    case Op::kTakesKey:
      for (int key = static_cast<int>(op.keys->keys.size()); key-- > 0;) {
        if (takes_key(frame, *op.keys, key)) return true;
      }
      return takes_optional_key(frame, *op.keys, op.keys->other_height);
    case Op::kTakesOtherKey:
      return takes_optional_key(frame, *op.keys, op.number);
    default:
      return !thread.after_newline;
  }
}

bool Machine::has_linked_key(const Frame& frame, uint64_t key) const {
  for (int link = frame.more_keys; link >= 0; link = keys_[link].previous) {
    if (keys_[link].key == key) return true;
  }
  return false;
}

bool Machine::takes_key(const Frame& frame, const KeyRules& rules, int key) const {
  const auto [place, height] = rules.keys[key];
  if (place >= 0 && rules.in_order) return place == frame.required;
  if (key < kKeyBits ? (frame.first_keys >> key & 1) != 0 : has_linked_key(frame, key)) return false;
  return place >= 0 || takes_optional_key(frame, rules, height);
}

bool Machine::takes_optional_key(const Frame& frame, const KeyRules& rules, int height) const {
  return frame.count + rules.required - frame.required < rules.max && has_room(frame, height);
}

void Machine::link_key(Frame& frame, uint64_t key) {
  keys_.push_back({key, frame.more_keys});
  frame.more_keys = static_cast<int>(keys_.size()) - 1;
}

}  // namespace tandem::schema
