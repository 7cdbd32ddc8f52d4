#pragma once

// Which rows of an n-gram table a token reads.

#include <cstdint>
#include <span>
#include <vector>

namespace tandem {

// The n-grams that end at a token, from two tokens up to the longest, each have as many *heads*. A head owns a range of
// the table's rows, and reads the one that the n-gram's hash falls on.
struct NgramHash {
  std::vector<uint64_t> multipliers;  // of this token, and then of each before it
  std::vector<uint64_t> sizes;        // of each head's range, those of the shortest n-grams first
  std::vector<uint64_t> offsets;
  std::vector<int32_t> classes;    // optional: what is hashed in place of each token id
  int32_t padding = 0;             // the token that stands for those before the start
  bool padding_ends_text = false;  // no n-gram reaches back beyond that token

  // Writes a row for each head. `earlier` is the tokens before `token`, or as many of the latest as the n-grams need.
  void find_rows(std::span<const int32_t> earlier, int32_t token, int64_t* rows) const;
};

// `count` primes in order, from `least` on. Both model families take their heads' sizes from these.
std::vector<uint64_t> primes_from(uint64_t least, int count);
// The offsets of ranges of these sizes, one after the other.
std::vector<uint64_t> offsets_of(std::span<const uint64_t> sizes);

}  // namespace tandem
