#include "checkpoint/safetensors/safetensors.h"

#include <gtest/gtest.h>

#include <ctime>

#include "support/expect_error.h"

namespace tandem {
namespace {

using test::expect_error;

std::string file_of(const std::string& header, const std::string& data) {
  std::string length;
  for (int byte = 0; byte < 8; ++byte) length += static_cast<char>(header.size() >> (8 * byte));
  return length + header + data;
}

std::string entry(std::string_view name, std::string_view dtype, std::string_view shape, std::string_view offsets) {
  return fmt::format(R"("{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{}]}})", name, dtype, shape, offsets);
}

std::string file_with_bytes(std::string_view name, const std::string& data) {
  const std::string size = std::to_string(data.size());
  return file_of("{" + entry(name, "U8", size, "0," + size) + "}", data);
}

std::string read(Checkpoint& checkpoint, const std::string& name, uint64_t offset, size_t count) {
  std::string bytes(count, '?');
  checkpoint.read(*checkpoint.find({name}), offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

class SafetensorsTest : public testing::Test {
 protected:
  [[nodiscard]] std::unique_ptr<Checkpoint> open() const { return open_safetensors(folder_.path()); }

  void expect_refusal(std::initializer_list<std::string_view> fragments) const {
    expect_error([&] { (void)open(); }, fragments);
  }

  void expect_header_refusal(const std::string& entries, size_t data_bytes, std::string_view fragment) const {
    folder_.write("model.safetensors", file_of("{" + entries + "}", std::string(data_bytes, 'x')));
    expect_refusal({fragment, "model.safetensors"});
  }

  void write_index(std::string_view weight_map) const {
    folder_.write("model.safetensors.index.json", fmt::format(R"({{"weight_map":{{{}}}}})", weight_map));
  }

  test::TempFolder folder_;
};

TEST_F(SafetensorsTest, ReadsOneFile) {
  const std::string header = R"({"__metadata__":{"format":"pt"},)" + entry("a", "BF16", "2,2", "4,12") + "," +
                             entry("scalar", "F32", "", "0,4") + "," + entry("empty", "I8", "0,5", "4,4") + "," +
                             entry("nibbles", "F4", "2,3", "12,15") + "}   ";
  folder_.write("model.safetensors", file_of(header, "0123abcdefghXYZ"));
  const auto checkpoint = open();
  const TensorInfo* a = checkpoint->find({"a", "F32", {9}});
  ASSERT_NE(a, nullptr);
  EXPECT_EQ(a->dtype, "BF16");
  EXPECT_EQ(a->shape, (std::vector<int64_t>{2, 2}));
  EXPECT_EQ(checkpoint->find({"__metadata__"}), nullptr);
  EXPECT_EQ(checkpoint->unused(), (std::vector<std::string>{"empty", "nibbles", "scalar"}));
  EXPECT_EQ(read(*checkpoint, "a", 3, 5), "defgh");
  EXPECT_EQ(read(*checkpoint, "scalar", 0, 4), "0123");
  EXPECT_EQ(read(*checkpoint, "nibbles", 0, 3), "XYZ");
  EXPECT_THROW(read(*checkpoint, "a", 3, 6), std::logic_error);
}

TEST_F(SafetensorsTest, ReadsOnlyTheShardsOfTheIndex) {
  write_index(R"("a":"one.safetensors","b":"two.safetensors")");
  folder_.write("one.safetensors", file_with_bytes("a", "first"));
  folder_.write("two.safetensors", file_with_bytes("b", "second"));
  folder_.write("stale.safetensors", file_with_bytes("a", "wrong"));
  const auto checkpoint = open();
  EXPECT_EQ(read(*checkpoint, "a", 0, 5), "first");
  EXPECT_EQ(read(*checkpoint, "b", 0, 6), "second");
  EXPECT_EQ(checkpoint->find({"b"})->file, folder_.path() / "two.safetensors");
}

TEST_F(SafetensorsTest, ReadsBeyondFourGigabytes) {
  const std::string header = "{" + entry("hole", "U8", "5000000000", "0,5000000000") + "," +
                             entry("a", "U8", "3", "5000000000,5000000003") + "}";
  folder_.write("model.safetensors", file_of(header, ""));
  std::filesystem::resize_file(folder_.path() / "model.safetensors", 8 + header.size() + 5'000'000'000);
  std::ofstream(folder_.path() / "model.safetensors", std::ios::app) << "end";
  EXPECT_EQ(read(*open(), "a", 0, 3), "end");
}

TEST_F(SafetensorsTest, RefusesAFileCutAnywhere) {
  const std::string whole = file_with_bytes("a", "0123456789");
  for (size_t size = 0; size < whole.size(); ++size) {
    folder_.write("model.safetensors", whole.substr(0, size));
    expect_refusal({"cut short", fmt::format("has {};", size)});
  }
  expect_refusal({fmt::format("needs {} bytes", whole.size())});
}

TEST_F(SafetensorsTest, ReportsAFileThatShrinksAfterOpening) {
  folder_.write("model.safetensors", file_with_bytes("a", "0123"));
  const auto checkpoint = open();
  std::filesystem::resize_file(folder_.path() / "model.safetensors", 8);
  expect_error([&] { read(*checkpoint, "a", 0, 4); }, {"shrank"});
}

TEST_F(SafetensorsTest, RefusesAnInconsistentHeader) {
  const std::string a = entry("a", "U8", "4", "0,4") + ",";
  expect_header_refusal(a + entry("b", "U8", "4", "2,6"), 6, "a and b overlap");
  expect_header_refusal(a + entry("b", "U8", "4", "5,9"), 9, "1 bytes before b");
  expect_header_refusal(a + entry("a", "U8", "4", "4,8"), 8, "belong to no tensor");
  expect_header_refusal(a + entry("b", "U8", "4", "4,8"), 9, "should have");
  expect_header_refusal(entry("a", "BF16", "2,3", "0,6"), 6, "needs 12 bytes and is given 6");
  expect_header_refusal(entry("a", "U8", "4294967296,4294967296", "0,0"), 0, "impossible shape");
  expect_header_refusal(entry("a", "U8", "-1", "0,1"), 1, "impossible shape");
  expect_header_refusal(entry("a", "U8", "1.5", "0,1"), 1, "impossible shape");
  expect_header_refusal(entry("a", "F4", "3", "0,1"), 1, "fraction of a byte");
  expect_header_refusal(entry("a", "U8", "4", "4,0"), 4, "impossible data_offsets");
  expect_header_refusal(entry("a", "U8", "4", "18446744073709551614,2"), 4, "impossible data_offsets");
  expect_header_refusal(entry("a", "U8", "4", "0"), 4, "impossible data_offsets");
  expect_header_refusal(entry("a", "Q4", "4", "0,4"), 4, "unknown dtype \"Q4\"");
  expect_header_refusal(R"("a":3)", 0, "unknown dtype");
  expect_header_refusal(R"("a":)", 0, "not valid JSON");
  folder_.write("model.safetensors", std::string(8, '\xff') + "{}");
  expect_refusal({"limit of 100000000"});
}

TEST_F(SafetensorsTest, RefusesShardsThatContradictTheIndex) {
  write_index(R"("a":"one.safetensors","b":"two.safetensors")");
  folder_.write("one.safetensors", file_with_bytes("a", "1"));
  expect_refusal({"two.safetensors is missing", "1 of the 2"});
  folder_.write("two.safetensors", file_with_bytes("c", "2"));
  expect_refusal({"two.safetensors lacks tensor b"});
  folder_.write("two.safetensors", file_with_bytes("a", "2"));
  expect_refusal({"tensor a is in both"});
  write_index(R"("a":"../one.safetensors")");
  expect_refusal({"beside the index"});
  write_index("");
  expect_refusal({"lists no tensors"});
}

TEST_F(SafetensorsTest, SaysWhatAFolderHoldsInstead) {
  expect_refusal({"neither model.safetensors nor", "--load-format dummy"});
  folder_.write("pytorch_model.bin", "");
  expect_refusal({"PyTorch", "pytorch_model.bin"});
  folder_.write("model-00001-of-00002.safetensors", "");
  expect_refusal({"no model.safetensors.index.json"});
  folder_.write("model.safetensors", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n");
  expect_refusal({"Git LFS pointer"});
  folder_.write("model.safetensors", "<!DOCTYPE html><html>Sign in</html>");
  expect_refusal({"not a safetensors file"});
}

TEST_F(SafetensorsTest, OpensAsManyTensorsAsV4HasQuickly) {
  std::string weight_map;
  for (int shard = 0; shard < 48; ++shard) {
    const std::string file = fmt::format("model-{:05}-of-00048.safetensors", shard + 1);
    std::string header = R"({"__metadata__":{})";
    for (int i = 0; i < 1500; ++i) {
      const std::string name = fmt::format("layers.{}.ffn.experts.{}.w1.weight", shard, i);
      header += "," + entry(name, "I8", "2,2", fmt::format("{},{}", 4 * i, 4 * i + 4));
      weight_map += fmt::format(R"({}"{}":"{}")", weight_map.empty() ? "" : ",", name, file);
    }
    folder_.write(file, file_of(header + "}", std::string(6000, 'x')));
  }
  write_index(weight_map);
  const std::clock_t start = std::clock();
  const auto checkpoint = open();
  const double cpu_seconds = static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
  EXPECT_LT(cpu_seconds, 3);
  EXPECT_EQ(checkpoint->unused().size(), 72'000);
}

}  // namespace
}  // namespace tandem
