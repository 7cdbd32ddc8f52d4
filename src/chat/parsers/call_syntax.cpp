#include "chat/parsers/call_syntax.h"

#include <algorithm>
#include <array>
#include <span>

namespace tandem::call_parsing {
namespace {

constexpr size_t kMaxTagWordBytes = 40;

// A tag's word is its lower-case letters and digits, without the markup's prefix.
struct TagWord {
  std::string_view word;
  Tag::Kind opening;
  Tag::Kind closing = Tag::kOtherClose;
  bool loose = false;
};

constexpr std::array kXmlWords{
    TagWord{"toolcall", Tag::kBlockOpen, Tag::kBlockClose},
    TagWord{"toolcalls", Tag::kBlockOpen, Tag::kBlockClose},
    TagWord{"functioncall", Tag::kBlockOpen, Tag::kBlockClose},
    TagWord{"functioncalls", Tag::kBlockOpen, Tag::kBlockClose},
    TagWord{"tooluse", Tag::kBlockOpen, Tag::kBlockClose, true},
    TagWord{"invoke", Tag::kCallOpen, Tag::kCallClose},
    TagWord{"function", Tag::kCallOpen, Tag::kCallClose},
    TagWord{"parameter", Tag::kKey, Tag::kValueClose},
    TagWord{"param", Tag::kKey, Tag::kValueClose, true},
    TagWord{"argument", Tag::kKey, Tag::kValueClose, true},
    TagWord{"arg", Tag::kKey, Tag::kValueClose, true},
    TagWord{"value", Tag::kNone, Tag::kValueClose, true},
    TagWord{"argkey", Tag::kKey, Tag::kValueClose},
    TagWord{"argvalue", Tag::kKey, Tag::kValueClose},
};

constexpr std::array kTokenWords{
    TagWord{"toolcallbegin", Tag::kCallOpen},          TagWord{"toolcallend", Tag::kCallClose},
    TagWord{"toolcallsbegin", Tag::kBlockOpen},        TagWord{"toolcallsend", Tag::kBlockClose},
    TagWord{"toolcallssectionbegin", Tag::kBlockOpen}, TagWord{"toolcallssectionend", Tag::kBlockClose},
    TagWord{"toolcallargumentbegin", Tag::kSeparator}, TagWord{"toolsep", Tag::kSeparator},
};

bool is_letter_or_digit(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9'); }

// One letter added, dropped or changed, or two swapped.
bool is_typo_of(std::string_view a, std::string_view b) {
  while (!a.empty() && !b.empty() && a.front() == b.front()) a.remove_prefix(1), b.remove_prefix(1);
  while (!a.empty() && !b.empty() && a.back() == b.back()) a.remove_suffix(1), b.remove_suffix(1);
  return (a.size() <= 1 && b.size() <= 1) || (a.size() == 2 && b.size() == 2 && a[0] == b[1] && a[1] == b[0]);
}

std::optional<TagWord> look_up_word(std::string_view word, CallDialect dialect) {
  constexpr size_t kShortestWithTypos = 6;
  const auto words = uses_token_tags(dialect) ? std::span<const TagWord>(kTokenWords) : kXmlWords;
  if (const auto exact = std::ranges::find(words, word, &TagWord::word); exact != words.end()) return *exact;
  for (const TagWord& known : words) {
    if (known.word.size() >= kShortestWithTypos && is_typo_of(word, known.word))
      return TagWord{known.word, known.opening, known.closing, true};
  }
  return std::nullopt;
}

// What comes before a tag's attributes.
struct TagStart {
  std::string word;
  bool closing = false;
  bool prefixed = false;  // with DSML or minimax
};

TagStart read_tag_start(Lookahead& ahead) {
  TagStart lead;
  if (!ahead.take("<")) return lead;
  while (lead.word.size() < kMaxTagWordBytes) {
    if (const char c = ahead.peek(); is_letter_or_digit(c)) {
      lead.word += static_cast<char>(c | 0x20);  // lower case; digits have the bit already
      ahead.move_to(ahead.position() + 1);
      if (lead.word == "dsml" || lead.word == "minimax") lead = {"", lead.closing, true};
    } else if (lead.word.empty() && ahead.take("/")) {
      lead.closing = true;
    } else if (!(lead.word.empty() && (ahead.take(" ") || ahead.take(":"))) &&
               !(ahead.take("_") || ahead.take("-") || ahead.take("|") || ahead.take("｜") || ahead.take("▁"))) {
      break;
    }
  }
  return lead;
}

void skip_spaces(Lookahead& ahead) {
  while (ahead.take(" ")) {
  }
}

std::string_view without_end(std::string_view text, std::string_view characters) {
  return text.substr(0, text.find_last_not_of(characters) + 1);
}

// Quoted, perhaps on one side only, or bare up to one of `stops`.
std::string_view read_attribute_value(Lookahead& ahead, std::string_view stops) {
  skip_spaces(ahead);
  for (const std::string_view quote_and_stops : {"\"<>\n", "'<>\n"}) {
    if (!ahead.take(quote_and_stops.substr(0, 1))) continue;
    skip_spaces(ahead);
    const std::string_view value = ahead.take_until(quote_and_stops);
    ahead.take(quote_and_stops.substr(0, 1));
    return without_end(value, " ");
  }
  const std::string_view written = ahead.take_until(stops);
  const std::string_view value = without_end(written, " /");
  ahead.move_to(ahead.position() - (written.size() - value.size()));
  return without_end(value, "\"'");
}

// Up to the tag's end. False if they are not those of a call's tags.
bool read_attributes(Lookahead& ahead, Tag& tag) {
  skip_spaces(ahead);
  if (ahead.take("=") || ahead.take(":")) tag.name = read_attribute_value(ahead, "<>\n");
  while (true) {
    skip_spaces(ahead);
    tag.self_closing = ahead.take("/");
    skip_spaces(ahead);
    if (ahead.take(">")) return true;
    if (ahead.peek() == '\n' || ahead.peek() == '<' || ahead.at_end_of_turn()) return tag.loose = true;
    const std::string_view attribute = read_attribute_value(ahead, "=<> \n");
    skip_spaces(ahead);
    if (!ahead.take("=")) {  // a name on its own
      if (attribute.empty() || !tag.name.empty()) return false;
      tag.name = attribute;
      tag.loose = true;
      continue;
    }
    const bool is_name = is_typo_of(attribute, "name") || attribute == "key";
    if (!is_name && attribute != "string" && attribute != "type") return false;
    const std::string_view value = read_attribute_value(ahead, "<> \n");
    if (is_name) tag.name = value;
    if (attribute == "string" && (value == "true" || value == "false")) tag.is_string = value == "true";
  }
}

bool take_plain_tag(Lookahead& ahead, std::string_view word, std::optional<bool> closing) {
  const size_t start = ahead.position();
  ahead.skip_blanks();
  const TagStart lead = read_tag_start(ahead);
  skip_spaces(ahead);
  if (is_typo_of(lead.word, word) && lead.closing == closing.value_or(lead.closing) && ahead.take(">")) return true;
  ahead.move_to(start);
  return false;
}

// GLM's `key</arg_key><arg_value>`, of which one tag may be missing.
Tag read_glm_key(Lookahead& ahead, bool loose) {
  ahead.skip_blanks();
  const std::string_view key = without_end(ahead.take_until("<\n"), " ");
  if (key.empty()) return {};
  const bool closed = take_plain_tag(ahead, "argkey", std::nullopt) || take_plain_tag(ahead, "argvalue", true);
  const bool opened = take_plain_tag(ahead, "argvalue", false);
  if (!opened) ahead.take("\n");
  return closed || opened ? Tag{Tag::kKey, std::string(key), loose} : Tag{};
}

// Gives a tag the kind that its attributes show it to have.
Tag settle_kind(Tag tag, const TagStart& lead) {
  const bool named = !tag.name.empty();
  if (lead.closing) {
    tag.loose |= named || tag.self_closing;
    tag.name = tag.kind == Tag::kOtherClose ? lead.word : "";
  } else if (tag.kind == Tag::kBlockOpen && named) {
    return tag.loose ? Tag{} : Tag{Tag::kCallOpen, tag.name, true, tag.self_closing};
  } else if (tag.kind == Tag::kKey && !named) {
    return {Tag::kValueClose, "", true};  // it lacks its slash
  } else if (tag.kind == Tag::kCallOpen && !named) {
    return {};
  }
  return tag;
}

Tag read_any_tag(Lookahead& ahead, CallDialect dialect) {
  const TagStart lead = read_tag_start(ahead);
  // DeepSeek-V4.1's word for the block is too common to count without the prefix.
  std::optional<TagWord> known = look_up_word(lead.prefixed && lead.word == "calls" ? "toolcalls" : lead.word, dialect);
  // An unknown word after the markup's own prefix is a misspelt tag.
  if (!known && lead.prefixed)
    known =
        TagWord{"", Tag::kBlockOpen, lead.word.starts_with("par") ? Tag::kValueClose : Tag::kOtherClose, lead.closing};
  if (!known && lead.closing && lead.word != "think") known = TagWord{"", Tag::kNone, Tag::kOtherClose, true};
  if (!known) return {};

  Tag tag{lead.closing ? known->closing : known->opening, "", known->loose};
  if (tag.kind == Tag::kNone) return {};
  const bool is_glm_tag = known->word == "argkey" || known->word == "argvalue";
  const bool is_argument_tag = tag.kind == Tag::kKey || tag.kind == Tag::kValueClose;
  tag.loose |= dialect == CallDialect::kDsml && !lead.prefixed;
  tag.loose |= dialect == CallDialect::kGlm ? !is_glm_tag && known->opening != Tag::kBlockOpen : is_glm_tag;
  // A key that cannot be read still ends the value before it, and breaks the call.
  if (!read_attributes(ahead, tag)) return tag.kind == Tag::kKey && !tag.loose ? Tag{Tag::kKey, "", true} : Tag{};

  if (uses_token_tags(dialect)) {
    if (!tag.name.empty()) return {};
    if (tag.kind != Tag::kCallOpen) return tag;
    ahead.skip_blanks();
    return {Tag::kCallOpen, read_name_and_separator(ahead, dialect).name, tag.loose};
  }
  if (is_argument_tag && known->word == "argkey") {
    if (!lead.closing) return read_glm_key(ahead, tag.loose);
    if (take_plain_tag(ahead, "argvalue", false)) return {Tag::kKey, "", tag.loose};  // its start is missing
    tag.loose = true;
  }
  tag = settle_kind(std::move(tag), lead);
  if (tag.kind == Tag::kOtherClose && lead.prefixed) tag.name.clear();
  return tag;
}

}  // namespace

bool Lookahead::at_end() {
  if (position_ < output_.text.size()) return false;
  starved_ |= output_.state == Output::kGrowing;
  return true;
}

char Lookahead::peek() { return position_ >= limit_ || at_end() ? '\0' : output_.text[position_]; }

bool Lookahead::take(std::string_view text) {
  const size_t start = position_;
  for (const char wanted : text) {
    if (peek() != wanted) {
      position_ = start;
      return false;
    }
    ++position_;
  }
  return true;
}

std::string_view Lookahead::take_until(std::string_view stops) {
  const size_t start = position_;
  for (char c = peek(); c != '\0' && stops.find(c) == std::string_view::npos; c = peek()) ++position_;
  return output_.text.substr(start, position_ - start);
}

void Lookahead::skip_blanks() {
  while (is_blank(peek())) ++position_;
}

Tag read_tag(Lookahead& ahead, CallDialect dialect) {
  if (ahead.peek() != '<') return {};
  const size_t start = ahead.position();
  Tag tag = read_any_tag(ahead, dialect);
  if (tag.kind == Tag::kNone) ahead.move_to(start);
  return tag;
}

Tag read_tag_or_key(Lookahead& ahead, CallDialect dialect) {
  if (dialect != CallDialect::kGlm || ahead.peek() == '<') return read_tag(ahead, dialect);
  const size_t start = ahead.position();
  const std::string_view key = read_name(ahead);
  if (!key.empty() && take_plain_tag(ahead, "argkey", true) && take_plain_tag(ahead, "argvalue", false))
    return {Tag::kKey, std::string(key)};
  ahead.move_to(start);
  return {};
}

std::string_view read_name(Lookahead& ahead) {
  const char first = ahead.peek();
  const bool starts_name = is_letter_or_digit(first) || first == '_' || static_cast<unsigned char>(first) >= 0x80;
  return starts_name ? ahead.take_until(" \t\r\n\"'`<>{}()[],=") : "";
}

Tag read_name_and_separator(Lookahead& ahead, CallDialect dialect) {
  std::string_view name = read_name(ahead);
  if (name.empty()) return {};
  const size_t after_name = ahead.position();
  ahead.skip_blanks();
  const std::optional<TagWord> next = look_up_word(read_tag_start(ahead).word, dialect);
  const bool separated = next && next->opening == Tag::kSeparator && ahead.take(">");
  if (!separated) ahead.move_to(after_name);
  if (separated && name == "function") {  // DeepSeek-V3 writes the call's type first
    ahead.skip_blanks();
    if (const std::string_view tool = read_name(ahead); !tool.empty()) name = tool;
  }
  return {Tag::kCallOpen, std::string(name), !separated};
}

bool read_json_fence(Lookahead& ahead) {
  const size_t start = ahead.position();
  if (ahead.take("```")) {
    ahead.take("json");
    ahead.skip_blanks();
    if (ahead.peek() == '{' || ahead.peek() == '[' || ahead.peek() == '"') return true;
  }
  ahead.move_to(start);
  return false;
}

}  // namespace tandem::call_parsing
