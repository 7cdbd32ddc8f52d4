#include "tokenizer/added_tokens.h"

#include <algorithm>
#include <utility>

#include "tokenizer/utf8.h"

namespace tandem {
namespace {

uint64_t edge(size_t node, char byte) { return node << 8 | static_cast<uint8_t>(byte); }

std::string_view without_trailing_space(std::string_view text) {
  while (!text.empty() && utf8::is_space(utf8::last(text).code)) text.remove_suffix(utf8::last(text).size);
  return text;
}

size_t skip_space(std::string_view text, size_t at) {
  while (at < text.size()) {
    const utf8::Character character = utf8::first(text.substr(at));
    if (!utf8::is_space(character.code)) break;
    at += character.size;
  }
  return at;
}

}  // namespace

void AddedTokenMatcher::add(AddedToken token) {
  size_t node = 0;
  for (const char byte : token.content)
    node = children_.try_emplace(edge(node, byte), children_.size() + 1).first->second;
  starts_a_token_[static_cast<uint8_t>(token.content[0])] = true;
  longest_ = std::max(longest_, token.content.size());
  token_at_node_[node] = tokens_.size();
  tokens_.push_back(std::move(token));
}

const AddedToken* AddedTokenMatcher::longest_at_start(std::string_view text, const Filter& counts) const {
  if (!can_start(text[0])) return nullptr;
  const AddedToken* longest = nullptr;
  size_t node = 0;
  for (const char byte : text) {
    const auto child = children_.find(edge(node, byte));
    if (child == children_.end()) break;
    node = child->second;
    const auto token = token_at_node_.find(node);
    if (token == token_at_node_.end()) continue;
    if (!counts || counts(tokens_[token->second], text.data())) longest = &tokens_[token->second];
  }
  return longest;
}

bool AddedTokenMatcher::is_unfinished(std::string_view text) const {
  size_t node = 0;
  for (const char byte : text) {
    const auto child = children_.find(edge(node, byte));
    if (child == children_.end()) return false;
    node = child->second;
  }
  return !token_at_node_.contains(node);
}

void AddedTokenMatcher::split(std::string_view text, const std::function<void(std::string_view)>& on_text,
                              const std::function<void(int32_t)>& on_token, const Filter& counts) const {
  size_t reported = 0;
  // The search goes on inside white space that rstrip swallowed, as it does in Hugging Face's tokenizers.
  for (size_t at = 0; at < text.size();) {
    const AddedToken* token = longest_at_start(text.substr(at), counts);
    if (token == nullptr) {
      ++at;
      continue;
    }
    if (reported < at) {
      const std::string_view before = text.substr(reported, at - reported);
      on_text(token->lstrip ? without_trailing_space(before) : before);
    }
    on_token(token->id);
    at += token->content.size();
    reported = token->rstrip ? skip_space(text, std::max(at, reported)) : at;
  }
  on_text(text.substr(reported));
}

}  // namespace tandem
