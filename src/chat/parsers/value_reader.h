#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "chat/parsers/call_draft.h"
#include "chat/parsers/call_syntax.h"

namespace tandem::call_parsing {

// Finds the end of a value between tags. Nothing in such a value is escaped, so it may quote markup, and its closer
// may be missing or misspelt.
//
// Quoted keys and closers are paired off. A closer that is left over, before a key or the call's end, ends the value.
// If the output has none, the markup is unbalanced, and the value ends at the first tag that could end it and that
// later text has not shown to be quoted. Text from that tag on is held back until one of the two is known.
class ValueReader {
 public:
  enum class Status : uint8_t { kMore, kEnded, kUnclosed };

  struct End {
    enum Kind : uint8_t {
      kOwnCloser,    // left over, and before other markup
      kStrayCloser,  // left over, but before text
      kOtherCloser,  // paired with a quoted key, or misspelt
      kNextKey,      // from here on the closer is missing
      kCallCloser,
      kNextCall,
    };

    Kind kind;
    size_t position;
    size_t next;  // where the call goes on
  };

  // If `hasty`, it does not wait to see whether the call's own closers were only quoted.
  ValueReader(size_t start, const Tag& key, bool hasty);

  Status read(const Output& output, Context& context, const CallDraft& call);

  // The value reaches at least this far.
  [[nodiscard]] size_t settled() const { return before_text_ ? before_text_->position : end_ ? end_->position : read_; }
  // After kEnded.
  [[nodiscard]] const End& end() const { return *end_; }

 private:
  // Where the reader is, if the value ends at end_.
  enum class Place : uint8_t { kSameCall, kText, kNextCall };

  // A tag in the value, and what comes after it.
  struct Found {
    Tag tag;
    size_t start = 0;
    size_t stop = 0;
    Tag next;
    bool before_text = false;  // not before a tag of any kind, or the end
    bool before_end = false;
    bool ends_line = false;
    bool punctuated = false;   // a stray comma or the like comes first
    bool before_name = false;  // of a declared tool, where calls start so

    [[nodiscard]] bool before_markup() const {
      return before_end || next.kind == Tag::kKey || next.opens() || next.closes();
    }
  };

  Status read_constrained(const Output& output, std::string_view closer);
  Found find_tag(Lookahead& ahead, const Output& output, const Context& context) const;
  // Those that return true have found the end.
  bool note(const Found& found, const Context& context, const CallDraft& call);
  bool note_closer(const Found& found, const CallDraft& call);
  void note_misspelt_closer(const Found& found);
  bool note_key(const Found& found, const CallDraft& call);
  void note_call_closer(const Found& found);
  void note_opener(const Found& found, const ToolTypes& tools);

  void set_end(std::optional<End> end);
  [[nodiscard]] bool ends_at(End::Kind kind) const { return end_ && end_->kind == kind; }
  [[nodiscard]] bool closes_cleanly() const {
    return (ends_at(End::kOwnCloser) || ends_at(End::kOtherCloser)) && !in_sentence_;
  }

  size_t read_;
  std::string key_;
  bool loose_;  // its key's tag is, so loose tags count as much as others
  bool hasty_;
  size_t quoted_keys_ = 0;  // that no closer has been paired with
  bool in_quoted_call_ = false;

  // An end that the call's closers and then text have followed. That text may mention tags, so only a later end that
  // closes cleanly takes its place.
  std::optional<End> before_text_;
  std::optional<End> end_;
  Place place_ = Place::kSameCall;
  // Since end_.
  bool call_closed_ = false;
  bool block_closed_ = false;
  bool in_sentence_ = true;          // no closer has come, or text follows the last on its line
  std::string next_key_;             // at a kNextKey
  std::optional<End> later_closer_;  // the first after it
};

}  // namespace tandem::call_parsing
