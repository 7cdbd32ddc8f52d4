#include "checkpoint/config.h"

#include <gtest/gtest.h>
#include <sys/stat.h>

#include "support/data.h"
#include "support/expect_error.h"

namespace tandem {
namespace {

using test::expect_error;

Config parse(std::string_view json) { return Config::parse(json, "config.json"); }

TEST(Config, ReadsEachType) {
  const Config config = parse(R"({"n": 7, "whole": 4096.0, "eps": 1e-6, "on": true, "name": "a", "none": null,
                                  "ids": [1, -2], "names": ["x", "y"], "rope": {"factor": 16}})");
  EXPECT_EQ(config.integer("n", 7, 7), 7);
  EXPECT_EQ(config.integer("whole", 1, 4096), 4096);
  EXPECT_EQ(config.number("eps"), 1e-6);
  EXPECT_TRUE(config.flag("on", false));
  EXPECT_EQ(config.text("name"), "a");
  EXPECT_EQ(config.integers("ids"), (std::vector{1, -2}));
  EXPECT_EQ(config.integers("n"), std::vector{7});
  EXPECT_EQ(config.texts("names"), (std::vector<std::string>{"x", "y"}));
  EXPECT_EQ(config.texts("name"), std::vector<std::string>{"a"});
  EXPECT_EQ(config.section("rope").number("factor"), 16);
  EXPECT_FALSE(config.has("none"));
  EXPECT_EQ(config.integer("none", 0, 9, 3), 3);
  EXPECT_TRUE(config.integers("none").empty());
  EXPECT_EQ(config.section("none").text("type", "default"), "default");
}

TEST(Config, NamesTheFileAndKeyOfABadValue) {
  const Config config = parse(R"({"a": {"b": {"n": "12"}}, "half": 1.5, "huge": 4294967297, "list": [1, "x"]})");
  expect_error([&] { (void)config.section("a").section("b").integer("n", 0, 99); }, {"config.json: a.b.n", "\"12\""});
  expect_error([&] { (void)config.number("absent"); }, {"absent is missing"});
  expect_error([&] { (void)config.integer("half", 0, 9); }, {"from 0 to 9", "1.5"});
  expect_error([&] { (void)config.integer("huge", 0, 9); }, {"4294967297"});
  expect_error([&] { (void)config.integers("huge"); }, {"4294967297"});
  expect_error([&] { (void)config.integers("list"); }, {"list", "\"x\""});
  expect_error([&] { (void)config.texts("list"); }, {"strings"});
  expect_error([&] { (void)config.flag("half", false); }, {"true or false"});
  expect_error([&] { (void)config.text("half"); }, {"a string"});
  expect_error([&] { (void)config.section("list"); }, {"an object"});
}

TEST(Config, AcceptsWhatPythonAndWindowsWrite) {
  const Config config = parse(
      "\xEF\xBB\xBF{\r\n"
      R"("limit": [0.0, Infinity], "a": NaN, "b": -Infinity, "text": "NaN \" Infinity [\\", "n": -3})");
  EXPECT_EQ(config.integer("n", -9, 9), -3);
  EXPECT_EQ(config.text("text"), R"(NaN " Infinity [\)");
  expect_error([&] { (void)config.number("a", 1); }, {"finite", "NaN"});
  expect_error([&] { (void)config.number("b", 1); }, {"finite", "-Infinity"});
}

TEST(Config, RefusesWhatIsNotAJsonObject) {
  expect_error([] { parse(""); }, {"config.json is not valid JSON"});
  expect_error([] { parse("{\n\"a\": 1,\n}"); }, {"line 3"});
  expect_error([] { parse(R"({"a": "cut\)"); }, {"not valid JSON"});
  expect_error([] { parse("[1]"); }, {"JSON object"});
  expect_error([] { parse("\xFF\xFE{"); }, {"UTF-16"});
  expect_error([] { parse("version https://git-lfs.github.com/spec/v1\n"); }, {"git lfs pull"});
}

TEST(Config, LimitsNestingAndSize) {
  const auto nested = [](size_t depth) {
    return "{\"a\":" + std::string(depth - 1, '[') + std::string(depth - 1, ']') + "}";
  };
  EXPECT_TRUE(parse(nested(64)).has("a"));
  expect_error([&] { parse(nested(65)); }, {"64 deep"});
  expect_error([&] { parse(nested(1'000'000)); }, {"64 deep"});

  const test::TempFolder folder;
  folder.write("big.json", "{}");
  std::filesystem::resize_file(folder.path() / "big.json", 16'000'001);
  expect_error([&] { Config::load(folder.path() / "big.json"); }, {"16000001 bytes", "limit of 16000000"});
}

TEST(Config, RefusesWhatIsNotAFile) {
  const test::TempFolder folder;
  expect_error([&] { Config::load(folder.path() / "config.json"); }, {"config.json", "No such file"});
  ASSERT_EQ(mkfifo((folder.path() / "pipe").c_str(), 0600), 0);
  expect_error([&] { Config::load(folder.path() / "pipe"); }, {"not a regular file"});
}

TEST(Config, ReadsThePublishedV4Config) {
  const auto path = test::outside_data("deepseek-v4-flash/config.json");
  if (!std::filesystem::exists(path)) GTEST_SKIP() << path << " is missing";
  const Config config = Config::load(path);
  EXPECT_EQ(config.integer("num_hidden_layers", 1, 999), 43);
  EXPECT_EQ(config.section("quantization_config").integers("weight_block_size"), (std::vector{128, 128}));
}

}  // namespace
}  // namespace tandem
