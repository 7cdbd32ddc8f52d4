#include "chat/parsers/detokenizer.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <fstream>
#include <random>
#include <thread>

#include "base/error.h"
#include "tokenizer/utf8.h"

namespace tandem {
namespace {

enum Token : uint8_t { kA, kB, kAb, kBab, kEuro1, kEuro2, kEuro3, kEuro3AndA, kEnd, kThink, kPadding, kTokenCount };

// The euro sign's bytes are spelled "â", "Ĥ" and "¬".
Tokenizer load_tiny_tokenizer() {
  const auto folder = std::filesystem::path(testing::TempDir()) / fmt::format("tandem-text-{}", getpid());
  std::filesystem::create_directories(folder);
  std::ofstream(folder / "tokenizer.json") << R"({
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
    "decoder": {"type": "ByteLevel"},
    "added_tokens": [{"id": 8, "content": "<end>", "special": true}, {"id": 9, "content": "<think>"},
                     {"id": 11, "content": "</think>"}, {"id": 12, "content": "\n"}],
    "model": {"type": "BPE", "merges": ["a b", "b ab"],
              "vocab": {"a": 0, "b": 1, "ab": 2, "bab": 3, "â": 4, "Ĥ": 5, "¬": 6, "¬a": 7}}})";
  Tokenizer tokenizer = Tokenizer::load(folder);
  std::filesystem::remove_all(folder);
  return tokenizer;
}

const Tokenizer& tiny() {
  static const Tokenizer kTokenizer = load_tiny_tokenizer();
  return kTokenizer;
}

using Pieces = std::vector<std::string>;

// One piece for each token, and one from finish().
Pieces pieces(Detokenizer& stream, const std::vector<int32_t>& tokens) {
  Pieces result;
  result.reserve(tokens.size() + 1);
  for (const int32_t token : tokens) result.push_back(stream.push(token));
  result.push_back(stream.finish());
  return result;
}

Pieces pieces(const OutputOptions& options, const std::vector<int32_t>& tokens) {
  Detokenizer stream(tiny(), options);
  return pieces(stream, tokens);
}

TEST(Detokenizer, WaitsForWholeCharacters) {
  EXPECT_EQ(pieces({}, {kEuro1, kEuro2, kEuro3AndA}), (Pieces{"", "", "€a", ""}));
  EXPECT_EQ(pieces({}, {kEuro1, kEuro2, kB, kEuro3, kEuro1}), (Pieces{"", "", "\uFFFDb", "\uFFFD", "", "\uFFFD"}));
}

TEST(Detokenizer, SkipsOnlySpecialTokensAndPadding) {
  EXPECT_EQ(pieces({}, {kEnd, kThink, kPadding, -1}), (Pieces{"", "<think>", "", "", ""}));
  EXPECT_EQ(pieces({.skip_special_tokens = false}, {kEnd, kPadding}), (Pieces{"<end>", "", ""}));
}

TEST(Detokenizer, HoldsBackOnlyWhatMayStartAStopString) {
  EXPECT_EQ(pieces({.stop = {"aab"}}, {kB, kA, kA, kA, kThink, kA}), (Pieces{"b", "", "", "a", "aa<think>", "", "a"}));
}

TEST(Detokenizer, StopsInsideAToken) {
  EXPECT_EQ(pieces({.stop = {"bb"}}, {kAb, kBab, kA}), (Pieces{"a", "", "", ""}));
  EXPECT_EQ(pieces({.stop = {"bb"}, .no_stop_trim = true}, {kAb, kBab, kA}), (Pieces{"ab", "b", "", ""}));
}

TEST(Detokenizer, StopsOnlyAfterTheReasoning) {
  const auto until_stop = [](ReasoningStart start, const char* stop, std::string_view text) {
    Detokenizer stream(tiny(), {.stop = {stop}, .reasoning = ReasoningMarkup{}, .reasoning_start = start});
    std::string result;
    for (const std::string& piece : pieces(stream, tiny().encode(text, false))) result += piece;
    return result;
  };
  EXPECT_EQ(until_stop(ReasoningStart::kInside, "b", "ab</think>aba"), "ab</think>a");
  EXPECT_EQ(until_stop(ReasoningStart::kMayOpen, "\n", "\n<think>a\n</think>\n\nb\na"), "\n<think>a\n</think>\n\nb");
  EXPECT_EQ(until_stop(ReasoningStart::kMayOpen, "b", "ab<think>a"), "a");
  EXPECT_EQ(until_stop(ReasoningStart::kInside, ">a", "b</think>ab"), "b</think>ab");
  EXPECT_EQ(until_stop(ReasoningStart::kInside, "b", "\n"), "\n");
}

TEST(Detokenizer, RefusesBadStopStrings) {
  for (const Pieces& stop : {Pieces{""}, Pieces{"\xE2"}, Pieces{std::string(kMaxStopStringBytes + 1, 'a')},
                             Pieces(kMaxStopStrings + 1, "a")}) {
    EXPECT_THROW(Detokenizer(tiny(), {.stop = stop}), BadRequest);
  }
}

std::pair<std::string, std::optional<std::string>> cut_whole_text(const std::string& text, OutputOptions options) {
  std::ranges::sort(options.stop, std::greater<>(), &std::string::size);
  for (size_t end = 1; end <= text.size(); ++end) {
    for (const std::string& stop : options.stop) {
      if (text.substr(0, end).ends_with(stop))
        return {text.substr(0, options.no_stop_trim ? end : end - stop.size()), stop};
    }
  }
  return {text, std::nullopt};
}

TEST(Detokenizer, EqualsTheWholeTextCutAtTheFirstStop) {
  std::mt19937 random(1);
  const Pieces stop_parts = {"a", "a", "a", "b", "b", "€", "\uFFFD", "<", "d>"};
  int stopped = 0;
  constexpr int kTrials = 20'000;
  for (int trial = 0; trial < kTrials; ++trial) {
    OutputOptions options{.skip_special_tokens = random() % 2 == 0, .no_stop_trim = random() % 2 == 0};
    options.stop.resize(random() % 4);
    for (std::string& stop : options.stop) {
      for (size_t parts = 1 + random() % 5; parts > 0; --parts) stop += stop_parts[random() % stop_parts.size()];
    }
    std::vector<int32_t> tokens(random() % 40);
    for (int32_t& token : tokens) token = static_cast<int32_t>(random() % (random() % 2 == 0 ? kEuro1 : kTokenCount));

    Detokenizer stream(tiny(), options);
    std::string streamed;
    for (const std::string& piece : pieces(stream, tokens)) {
      ASSERT_TRUE(utf8::is_valid(piece)) << "trial " << trial;
      streamed += piece;
    }
    const auto [text, stop] = cut_whole_text(tiny().decode(tokens, options.skip_special_tokens), options);
    ASSERT_EQ(streamed, text) << "trial " << trial;
    ASSERT_EQ(stream.matched_stop(), stop) << "trial " << trial;
    stopped += stop ? 1 : 0;
  }
  EXPECT_GT(stopped, kTrials / 4);
}

TEST(Tokenizer, RefusesTextThatIsNotUtf8OrTooLong) {
  for (const char* text : {"a\xE2\x82", "\xC0\x80", "\xED\xA0\x80", "\xF4\x90\x80\x80", "\x80"}) {
    EXPECT_THROW((void)tiny().encode(text, false), BadRequest);
  }
  EXPECT_THROW((void)tiny().encode(std::string(Tokenizer::kMaxTextBytes + 1, 'a'), false), BadRequest);
}

TEST(Tokenizer, EncodesOnManyThreadsAtOnce) {
  const std::vector<int32_t> expected = {kBab, kEuro1, kEuro2, kEuro3, kAb, kA, kEnd, kB};
  std::atomic<int> wrong = 0;
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int i = 0; i < 20'000; ++i) wrong += tiny().encode("bab€aba<end>b", false) == expected ? 0 : 1;
    });
  }
  threads.clear();
  EXPECT_EQ(wrong, 0);
}

}  // namespace
}  // namespace tandem
