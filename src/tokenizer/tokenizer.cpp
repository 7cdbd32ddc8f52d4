#include "tokenizer/tokenizer.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/error.h"
#include "tokenizer/added_tokens.h"
#include "tokenizer/bpe.h"
#include "tokenizer/pre_tokenizer.h"
#include "tokenizer/sources.h"
#include "tokenizer/utf8.h"

namespace tandem {
namespace {

struct Entry {
  std::string bytes;
  bool special = false;
};

using AddedTokens = std::map<std::string, AddedToken>;  // by content

// As in transformers, tokenizer_config.json adds to tokenizer.json and overrules it.
AddedTokens collect_added_tokens(const TokenizerFile& file, const TokenizerConfig& config) {
  AddedTokens added;
  for (const auto* tokens : {&file.added_tokens, &config.added_tokens}) {
    for (const AddedToken& token : *tokens) {
      AddedToken& slot = added.try_emplace(token.content, token).first->second;
      const auto in_vocab = file.model.vocab.find(token.content);
      const int32_t known_id = in_vocab == file.model.vocab.end() ? slot.id : in_vocab->second;
      if (known_id != token.id) fail("'{}' has two ids, {} and {}", token.content, known_id, token.id);
      slot = token;
    }
  }
  for (const auto& [name, content] : config.named_tokens) {
    const auto in_vocab = file.model.vocab.find(content);
    if (in_vocab != file.model.vocab.end() && !content.empty()) {
      added.try_emplace(content, AddedToken{.content = content, .id = in_vocab->second, .special = true});
    }
  }
  return added;
}

std::vector<Entry> list_entries(const BpeModel& model, const AddedTokens& added) {
  std::vector<Entry> entries;
  const auto define = [&](size_t id, std::string bytes) {
    if (id >= entries.size()) entries.resize(id + 1);
    if (!entries[id].bytes.empty()) fail("two tokens have the id {}", id);
    entries[id].bytes = std::move(bytes);
  };
  for (const auto& [spelling, id] : model.vocab) define(id, spelled_bytes(spelling).value_or(spelling));
  for (const auto& [content, token] : added) {
    if (!model.vocab.contains(content)) define(token.id, content);
    entries[token.id].special = token.special;
  }
  return entries;
}

std::optional<int32_t> find_named(const TokenizerConfig& config, const AddedTokens& added, const char* name) {
  const auto content = config.named_tokens.find(name);
  if (content == config.named_tokens.end()) return std::nullopt;
  const auto token = added.find(content->second);
  if (token == added.end()) fail("the {} '{}' is not in the vocabulary", name, content->second);
  return token->second.id;
}

// Has room for a token a byte: growing would hold two copies of a long prompt.
std::vector<int32_t> room_for_tokens(std::string_view text) {
  if (text.size() > Tokenizer::kMaxTextBytes) {
    fail<BadRequest>("the text has {} bytes, and the limit is {}", text.size(), Tokenizer::kMaxTextBytes);
  }
  if (!utf8::is_valid(text)) fail<BadRequest>("the text is not valid UTF-8");
  std::vector<int32_t> tokens;
  tokens.reserve(text.size() + 2);
  return tokens;
}

void release_spare_room(std::vector<int32_t>& tokens) {
  if (tokens.size() < tokens.capacity() / 2) tokens.shrink_to_fit();
}

}  // namespace

struct Tokenizer::Parts {
  Parts(TokenizerFile file, const TokenizerConfig& config)
      : nfc(file.nfc), steps(std::move(file.steps)), bpe(file.model), prefix(file.prefix), suffix(file.suffix) {
    AddedTokens added = collect_added_tokens(file, config);
    entries = list_entries(file.model, added);
    eos = find_named(config, added, "eos_token");
    if (const auto bos = config.adds_bos ? find_named(config, added, "bos_token") : std::nullopt) prefix = {*bos};
    for (const auto* ids : {&prefix, &suffix}) {
      for (const size_t id : *ids) {
        if (id >= entries.size() || entries[id].bytes.empty())
          fail("the post-processor adds {}, which is no token's id", id);
      }
    }
    for (auto& [content, token] : added) {
      all_added.add(token);
      if (token.normalized && nfc) token.content = utf8::nfc(content);
      (token.normalized ? added_after_normalizing : added_before_normalizing).add(token);
    }
  }

  bool nfc;
  std::vector<SplitStep> steps;
  Bpe bpe;
  std::vector<int32_t> prefix;
  std::vector<int32_t> suffix;
  AddedTokenMatcher all_added;
  AddedTokenMatcher added_before_normalizing;
  AddedTokenMatcher added_after_normalizing;
  std::vector<Entry> entries;  // by id
  std::optional<int32_t> eos;
};

Tokenizer::Tokenizer(std::shared_ptr<const Parts> parts) : parts_(std::move(parts)) {}

Tokenizer Tokenizer::load(const std::filesystem::path& model) {
  TokenizerFile file = load_vocabulary(model);
  const TokenizerConfig config = load_tokenizer_config(model);
  try {
    return Tokenizer(std::make_shared<Parts>(std::move(file), config));
  } catch (const Error& error) {
    fail("{}: {}. Use the tokenizer files that were published with the model.", vocabulary_file(model).string(),
         error.what());
  }
}

std::vector<int32_t> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  const Parts& parts = *parts_;
  std::vector<int32_t> tokens = room_for_tokens(text);
  const auto on_token = [&](int32_t token) { tokens.push_back(token); };
  const auto on_word = [&](std::string_view word) { parts.bpe.encode(word, tokens); };
  const auto on_normalized = [&](std::string_view piece) { for_each_word(parts.steps, piece, on_word); };
  const auto on_raw = [&](std::string_view piece) {
    parts.added_after_normalizing.split(parts.nfc ? utf8::nfc(piece) : piece, on_normalized, on_token);
  };

  if (add_special_tokens) tokens.assign(parts.prefix.begin(), parts.prefix.end());
  parts.added_before_normalizing.split(text, on_raw, on_token);
  if (add_special_tokens) tokens.insert(tokens.end(), parts.suffix.begin(), parts.suffix.end());
  release_spare_room(tokens);
  return tokens;
}

std::vector<int32_t> Tokenizer::encode_quoted(std::string_view text, const std::vector<bool>& quoted,
                                              const std::function<bool(int32_t)>& is_marker) const {
  const Parts& parts = *parts_;
  std::vector<int32_t> tokens = room_for_tokens(text);
  const auto is_real_marker = [&](const AddedToken& token, const char* place) {
    const auto begin = quoted.begin() + (place - text.data());
    return is_marker(token.id) && std::none_of(begin, begin + std::ssize(token.content), std::identity());
  };
  const auto is_no_marker = [&](const AddedToken& token, const char*) { return !is_marker(token.id); };

  const auto on_token = [&](int32_t token) { tokens.push_back(token); };
  const auto on_word = [&](std::string_view word) {
    const std::ptrdiff_t first = std::ssize(tokens);
    parts.bpe.encode(word, tokens);
    if (std::none_of(tokens.begin() + first, tokens.end(), std::cref(is_marker))) return;
    // The vocabulary has the marker as an ordinary token too, and merges have made it.
    tokens.resize(first);
    for (size_t at = 0; at < word.size(); ++at) parts.bpe.encode(word.substr(at, 1), tokens);
  };
  const auto on_normalized = [&](std::string_view piece) { for_each_word(parts.steps, piece, on_word); };
  const auto on_unmarked = [&](std::string_view piece) {
    parts.added_after_normalizing.split(parts.nfc ? utf8::nfc(piece) : piece, on_normalized, on_token, is_no_marker);
  };
  const auto on_raw = [&](std::string_view piece) {
    parts.added_after_normalizing.split(piece, on_unmarked, on_token, is_real_marker);
  };
  parts.added_before_normalizing.split(text, on_raw, on_token, [&](const AddedToken& token, const char* place) {
    return is_no_marker(token, place) || is_real_marker(token, place);
  });
  release_spare_room(tokens);
  return tokens;
}

std::string Tokenizer::decode(std::span<const int32_t> tokens, bool skip_special_tokens) const {
  std::string joined;
  for (const int32_t token : tokens) {
    if (!skip_special_tokens || !is_special(token)) joined += bytes(token);
  }
  return utf8::take_text(joined, /*more_may_follow=*/false);
}

std::string_view Tokenizer::bytes(int32_t token) const {
  if (token < 0 || token >= vocab_size()) return {};
  return parts_->entries[token].bytes;
}

bool Tokenizer::is_special(int32_t token) const {
  return token >= 0 && token < vocab_size() && parts_->entries[token].special;
}

const AddedTokenMatcher& Tokenizer::added_tokens() const { return parts_->all_added; }

int Tokenizer::vocab_size() const { return static_cast<int>(parts_->entries.size()); }

std::optional<int32_t> Tokenizer::eos_token_id() const { return parts_->eos; }

}  // namespace tandem
