#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

namespace tandem {

// Tokens are spelled as in tokenizer.json, where each byte is a printable character: a space is "Ġ".
struct BpeModel {
  std::unordered_map<std::string, int32_t> vocab;
  std::vector<std::pair<std::string, std::string>> merges;  // the first is applied first
  bool ignore_merges = false;                               // a word that is a token is taken whole
  bool has_unknown_token = false;
  bool merges_by_id = false;  // as in tiktoken: any two tokens that make a third merge, the lowest id first
};

// The bytes that a spelling stands for. Nothing if it holds other characters, as special tokens may.
std::optional<std::string> spelled_bytes(std::string_view spelling);
std::string spelling_of(std::string_view bytes);

// Byte-pair encoding of single words.
class Bpe {
 public:
  // Throws Error for a merge of or into something outside the vocabulary.
  explicit Bpe(const BpeModel& model);

  // Appends the word's tokens, in O(n log n). A byte without a token is dropped, as it was in training.
  void encode(std::string_view word, std::vector<int32_t>& tokens) const;

 private:
  struct Merge {
    uint32_t priority;
    int32_t token;
  };

  // Appends the tokens that start within the first `wanted` bytes, and returns the bytes that they cover.
  size_t encode_start(std::string_view word, size_t wanted, std::vector<int32_t>& tokens) const;
  [[nodiscard]] const Merge* find_merge(int32_t left, int32_t right) const;

  std::array<int32_t, 256> byte_tokens_{};
  std::unordered_map<uint64_t, Merge> merges_;
  std::unordered_map<std::string, int32_t> whole_words_;  // empty without ignore_merges
};

}  // namespace tandem
