#include "tokenizer/bpe.h"

#include <algorithm>
#include <functional>
#include <queue>
#include <utility>

#include "base/error.h"
#include "tokenizer/utf8.h"

namespace tandem {
namespace {

constexpr int32_t kNone = -1;
constexpr size_t kMaxTokenBytes = 4096;  // as every cut of a token is tried

// Merging takes 24 bytes of memory a byte, so a very long word is done in windows. Each window's last tokens, which
// what follows could change, are left to the next.
constexpr size_t kWindowBytes = size_t{256} << 10;
constexpr size_t kWindowOverlapBytes = size_t{16} << 10;

// Printable Latin-1 bytes stand for themselves, and the other 68 take the codes from 256 on.
constexpr auto kByteOfCode = [] {
  std::array<int, 256 + 68> bytes{};
  bytes.fill(kNone);
  int next_code = 256;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    bytes[printable ? byte : next_code++] = byte;
  }
  return bytes;
}();

uint64_t pack(uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; }

bool occurs_in_utf8(int byte) { return byte < 0xC0 || (byte >= 0xC2 && byte <= 0xF4); }

// A node of the word's linked list.
struct Symbol {
  int32_t token;  // kNone once merged into its left neighbour
  int32_t previous;
  int32_t next;
  int32_t first_byte;
};

}  // namespace

std::optional<std::string> spelled_bytes(std::string_view spelling) {
  std::string bytes;
  while (!spelling.empty()) {
    const auto [code, size] = utf8::first(spelling);
    if (code >= kByteOfCode.size() || kByteOfCode[code] == kNone) return std::nullopt;
    bytes += static_cast<char>(kByteOfCode[code]);
    spelling.remove_prefix(size);
  }
  return bytes;
}

std::string spelling_of(std::string_view bytes) {
  static constexpr auto kCodeOfByte = [] {
    std::array<int, 256> codes{};
    for (int code = 0; code < std::ssize(kByteOfCode); ++code) {
      if (kByteOfCode[code] != kNone) codes[kByteOfCode[code]] = code;
    }
    return codes;
  }();
  std::string spelling;
  for (const uint8_t byte : bytes) {
    const int code = kCodeOfByte[byte];
    if (code >= 0x80) spelling += static_cast<char>(0xC0 | code >> 6);
    spelling += static_cast<char>(code >= 0x80 ? 0x80 | (code & 0x3F) : code);
  }
  return spelling;
}

Bpe::Bpe(const BpeModel& model) {
  byte_tokens_.fill(kNone);
  for (const auto& [spelling, id] : model.vocab) {
    const std::optional<std::string> bytes = spelled_bytes(spelling);
    if (!bytes) continue;
    if (bytes->size() == 1) byte_tokens_[static_cast<uint8_t>(bytes->front())] = id;
    if (model.ignore_merges) whole_words_.emplace(*bytes, id);
  }
  for (int byte = 0; byte < 256; ++byte) {
    if (model.has_unknown_token && byte_tokens_[byte] == kNone && occurs_in_utf8(byte)) {
      fail("unk_token or byte_fallback is not supported, and byte {:#04x} would need it", byte);
    }
  }

  if (model.merges_by_id) {
    for (const auto& [spelling, id] : model.vocab) {
      if (spelling.size() > kMaxTokenBytes) fail("a token is longer than {} bytes", kMaxTokenBytes);
      for (size_t cut = 1; cut < spelling.size(); ++cut) {
        const auto left = model.vocab.find(spelling.substr(0, cut));
        const auto right = left != model.vocab.end() ? model.vocab.find(spelling.substr(cut)) : left;
        if (right != model.vocab.end()) merges_[pack(left->second, right->second)] = {static_cast<uint32_t>(id), id};
      }
    }
    return;
  }

  const auto id_of = [&](const std::string& spelling) {
    const auto token = model.vocab.find(spelling);
    if (token == model.vocab.end()) fail("a merge needs the token '{}', which the vocabulary lacks", spelling);
    return token->second;
  };
  merges_.reserve(2 * model.merges.size());
  uint32_t priority = 0;
  for (const auto& [left, right] : model.merges)
    merges_[pack(id_of(left), id_of(right))] = {priority++, id_of(left + right)};
}

const Bpe::Merge* Bpe::find_merge(int32_t left, int32_t right) const {
  const auto merge = merges_.find(pack(left, right));
  return merge == merges_.end() ? nullptr : &merge->second;
}

void Bpe::encode(std::string_view word, std::vector<int32_t>& tokens) const {
  if (!whole_words_.empty() && word.size() <= kWindowBytes) {
    if (const auto whole = whole_words_.find(std::string(word)); whole != whole_words_.end()) {
      tokens.push_back(whole->second);
      return;
    }
  }
  while (word.size() > kWindowBytes) {
    word.remove_prefix(encode_start(word.substr(0, kWindowBytes), kWindowBytes - kWindowOverlapBytes, tokens));
  }
  encode_start(word, word.size(), tokens);
}

size_t Bpe::encode_start(std::string_view word, size_t wanted, std::vector<int32_t>& tokens) const {
  std::vector<Symbol> symbols;
  symbols.reserve(word.size());
  for (int32_t byte = 0; byte < std::ssize(word); ++byte) {
    const int32_t token = byte_tokens_[static_cast<uint8_t>(word[byte])];
    const auto at = static_cast<int32_t>(symbols.size());
    if (token != kNone) symbols.push_back({token, at - 1, at + 1, byte});
  }
  if (symbols.empty()) return word.size();
  symbols.back().next = kNone;

  const auto merge_at = [&](int32_t at) -> const Merge* {
    if (at == kNone || symbols[at].next == kNone) return nullptr;
    return find_merge(symbols[at].token, symbols[symbols[at].next].token);
  };
  // Rank and position: the lowest priority goes first, then the leftmost.
  std::vector<uint64_t> storage;
  storage.reserve(symbols.size());
  std::priority_queue candidates(std::greater<>(), std::move(storage));
  const auto propose = [&](int32_t at) {
    if (const Merge* merge = merge_at(at)) candidates.push(pack(merge->priority, at));
  };
  for (int32_t at = 0; at < std::ssize(symbols); ++at) propose(at);

  while (!candidates.empty()) {
    const uint64_t candidate = candidates.top();
    candidates.pop();
    const auto at = static_cast<int32_t>(static_cast<uint32_t>(candidate));
    const Merge* merge = merge_at(at);
    const bool overtaken = merge == nullptr || pack(merge->priority, at) != candidate;
    if (overtaken) continue;

    Symbol& left = symbols[at];
    Symbol& right = symbols[left.next];
    left.token = merge->token;
    left.next = right.next;
    right = {kNone, kNone, kNone, kNone};
    if (left.next != kNone) symbols[left.next].previous = at;
    propose(left.previous);
    propose(at);
  }
  for (int32_t at = 0; at != kNone; at = symbols[at].next) {
    if (std::cmp_greater_equal(symbols[at].first_byte, wanted)) return symbols[at].first_byte;
    tokens.push_back(symbols[at].token);
  }
  return word.size();
}

}  // namespace tandem
