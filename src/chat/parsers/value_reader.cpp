#include "chat/parsers/value_reader.h"

#include <algorithm>
#include <cctype>

namespace tandem::call_parsing {
namespace {

// What follows an unbalanced value is read twice. Past this sum, a value ends at the first tag that could end it, which
// keeps time linear.
constexpr size_t kMaxBytesReadAgain = 1 << 20;

// As read_tag() spells the word of a tag.
std::string as_tag_word(std::string_view key) {
  std::string word;
  for (const unsigned char c : key) {
    if (std::isalnum(c) != 0) word += static_cast<char>(std::tolower(c));
  }
  return word;
}

}  // namespace

ValueReader::ValueReader(size_t start, const Tag& key, bool hasty)
    : read_(start), key_(as_tag_word(key.name)), loose_(key.loose), hasty_(hasty) {}

ValueReader::Status ValueReader::read(const Output& output, Context& context, const CallDraft& call) {
  // A client's own grammar can write tagged values where the markup has none.
  if (context.constrained && !context.markup->value_close.empty())
    return read_constrained(output, context.markup->value_close);
  bool ended = false;
  while (!ended) {
    read_ = std::min(output.text.find('<', read_), output.text.size());
    if (read_ == output.text.size()) break;
    Lookahead ahead(output, read_);
    const Found found = find_tag(ahead, output, context);
    if (ahead.starved()) return Status::kMore;
    read_ = found.stop;
    ended = note(found, context, call) || (end_ && context.bytes_read_again > kMaxBytesReadAgain);
  }
  if (!ended) {
    if (output.state == Output::kGrowing) return Status::kMore;
    // In an output that was cut off, the closer may just not have come yet.
    const bool complete = ends_at(End::kOwnCloser) && (block_closed_ || place_ == Place::kNextCall);
    if (output.state == Output::kCutOff ? !complete : !end_ && !before_text_) return Status::kUnclosed;
  }
  if (before_text_ && !closes_cleanly()) end_ = before_text_;
  before_text_.reset();
  context.bytes_read_again += read_ - end_->next;
  return Status::kEnded;
}

// A grammar lets a value hold anything but its closer.
ValueReader::Status ValueReader::read_constrained(const Output& output, std::string_view closer) {
  closer.remove_prefix(closer.find('<'));
  for (; (read_ = std::min(output.text.find('<', read_), output.text.size())) < output.text.size(); ++read_) {
    Lookahead ahead(output, read_);
    if (ahead.take(closer)) {
      end_ = {End::kOwnCloser, read_, ahead.position()};
      return Status::kEnded;
    }
    if (ahead.starved()) break;
  }
  return output.state == Output::kGrowing ? Status::kMore : Status::kUnclosed;
}

ValueReader::Found ValueReader::find_tag(Lookahead& ahead, const Output& output, const Context& context) const {
  Found found{read_tag(ahead, context.dialect()), read_, ahead.position()};
  // A closer named after the key, or with an unknown word after the markup's prefix.
  if (found.tag.kind == Tag::kOtherClose && (found.tag.name.empty() || found.tag.name == key_))
    found.tag.kind = Tag::kValueClose;
  const bool ignored = found.tag.kind == Tag::kNone || found.tag.kind == Tag::kOtherClose;
  if (ignored || (output.text[read_ - 1] == '`' && ahead.peek() == '`')) return {{}, read_, read_ + 1};
  if (found.tag.kind == Tag::kKey) return found;

  found.punctuated = found.tag.kind == Tag::kValueClose && (ahead.take(",") || ahead.take(";") || ahead.take(">"));
  found.ends_line = ahead.peek() == '\n';
  ahead.skip_blanks();
  found.before_end = ahead.at_end();
  found.before_text = !found.before_end && ahead.peek() != '<';
  found.next = read_tag_or_key(ahead, context.dialect());
  if (context.dialect() == CallDialect::kGlm && found.next.kind == Tag::kNone)
    found.before_name = context.tools->find(read_name(ahead)) != nullptr;
  return found;
}

bool ValueReader::note(const Found& found, const Context& context, const CallDraft& call) {
  const Tag& tag = found.tag;
  const bool counts = !tag.loose || loose_;
  if (tag.kind == Tag::kValueClose && counts) return note_closer(found, call);
  if (tag.kind == Tag::kValueClose) note_misspelt_closer(found);
  if (tag.kind == Tag::kKey && counts && !tag.self_closing) return note_key(found, call);
  if (tag.closes() && (counts || end_)) note_call_closer(found);
  if (tag.opens() && (counts || end_)) note_opener(found, *context.tools);
  return false;
}

bool ValueReader::note_closer(const Found& found, const CallDraft& call) {
  if (quoted_keys_ == 0) {
    set_end(End{found.before_markup() ? End::kOwnCloser : End::kStrayCloser, found.start, found.stop});
    if (found.next.kind == Tag::kKey && found.punctuated && !call.awaits(found.next.name))
      end_->kind = End::kStrayCloser;
    if (!ends_at(End::kOwnCloser)) return false;
    in_sentence_ = false;
    return found.next.kind == Tag::kKey || (hasty_ && found.next.closes() && !found.next.loose);
  }
  --quoted_keys_;
  if (place_ == Place::kText || !found.before_markup()) set_end(std::nullopt);
  const End here{End::kOtherCloser, found.start, found.stop};
  if (found.before_markup() && !end_) set_end(here);
  if (found.before_markup() && !later_closer_) later_closer_ = here;
  return false;
}

void ValueReader::note_misspelt_closer(const Found& found) {
  if (!found.before_markup() || (found.next.loose && !found.next.closes())) return;
  const bool is_own = quoted_keys_ == 0 && found.next.closes() && !found.next.loose;
  if (end_ && !ends_at(End::kStrayCloser) && place_ != Place::kText) return;
  set_end(End{is_own ? End::kOwnCloser : End::kOtherCloser, found.start, found.stop});
}

bool ValueReader::note_key(const Found& found, const CallDraft& call) {
  // The next call's arguments have begun.
  const bool closed = before_text_ || ends_at(End::kOwnCloser) || (call_closed_ && !in_quoted_call_);
  if (closed && place_ == Place::kNextCall) return true;
  const bool awaited = call.awaits(found.tag.name);
  if (place_ == Place::kText || (ends_at(End::kStrayCloser) && !awaited)) set_end(std::nullopt);
  // The key comes again, so it was only quoted the first time.
  if (ends_at(End::kNextKey) && place_ == Place::kSameCall && found.tag.name == next_key_ && later_closer_)
    set_end(later_closer_);
  if (!end_ && awaited) {
    set_end(End{End::kNextKey, found.start, found.start});
    next_key_ = found.tag.name;
  }
  ++quoted_keys_;
  return false;
}

void ValueReader::note_call_closer(const Found& found) {
  const bool quoted_before = place_ == Place::kText && !ends_at(End::kOwnCloser) && !ends_at(End::kStrayCloser);
  if (!end_ || quoted_before) set_end(End{End::kCallCloser, found.start, found.start});
  place_ = found.before_text && !found.before_name ? Place::kText : Place::kNextCall;
  in_quoted_call_ &= place_ != Place::kText;
  in_sentence_ = found.before_text && !found.ends_line;
  if (place_ == Place::kText && ends_at(End::kOwnCloser) && !(before_text_ && in_sentence_)) before_text_ = end_;
  call_closed_ = true;
  block_closed_ |= found.tag.kind == Tag::kBlockClose;
}

void ValueReader::note_opener(const Found& found, const ToolTypes& tools) {
  const bool starts_call = found.tag.kind == Tag::kCallOpen ? tools.find(found.tag.name) != nullptr
                                                            : found.next.kind == Tag::kCallOpen || found.before_name;
  in_quoted_call_ |= !call_closed_ || place_ != Place::kNextCall;
  if (!end_ && starts_call) set_end(End{End::kNextCall, found.start, found.start});
  if (end_) place_ = Place::kNextCall;
}

void ValueReader::set_end(std::optional<End> end) {
  end_ = end;
  place_ = Place::kSameCall;
  call_closed_ = block_closed_ = false;
  in_sentence_ = true;
  later_closer_.reset();
}

}  // namespace tandem::call_parsing
