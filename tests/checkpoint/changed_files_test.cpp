// A file of weights that changes after its header was read is refused, in every container.

#include <gtest/gtest.h>

#include <array>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <tuple>

#include "checkpoint/model_files.h"
#include "support/expect_error.h"
#include "support/gguf_file.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;

struct WeightsFile {
  std::string name;
  std::string tensor;
  std::string content;
};

WeightsFile weights_file_of(std::string_view container) {
  const std::string values(64, 'a');
  if (container == "gguf")
    return {"model.gguf", "w", test::GgufFile{.tensors = {{"w", std::vector<float>(16)}}}.bytes()};
  if (container == "unmerged")
    return {"_layer_0/_numa_0/INT8_up_0_64Byte_quant_.kt", "blk.0.ffn_up_exps.0.numa.0.weight", values};
  const std::string header = R"({"w":{"dtype":"U8","shape":[64],"data_offsets":[0,64]}})";
  return {"model.safetensors", "w", static_cast<char>(header.size()) + std::string(7, '\0') + header + values};
}

void change_file(const fs::path& file, std::string_view how, std::string content) {
  content.back() ^= 1;
  if (how == "overwritten") {
    std::fstream(file, std::ios::in | std::ios::out | std::ios::binary) << content;
  } else if (how == "truncated") {
    fs::resize_file(file, content.size() - 1);
  } else if (how == "removed") {
    fs::remove(file);
  } else {  // as rsync does it, with the old time of modification
    const fs::path copy = file.string() + ".new";
    std::ofstream(copy, std::ios::binary) << content;
    fs::last_write_time(copy, fs::last_write_time(file));
    fs::rename(copy, file);
  }
}

using ChangedFile = testing::TestWithParam<std::tuple<std::string, std::string>>;

TEST_P(ChangedFile, IsRefusedByTheNextReadAndAtTheEndOfLoading) {
  const auto& [container, how] = GetParam();
  const WeightsFile weights = weights_file_of(container);
  const test::TempFolder folder;
  const fs::path file = folder.path() / weights.name;
  folder.write(weights.name, weights.content);
  // File times advance in ticks, and a real download is older than one.
  fs::last_write_time(file, fs::last_write_time(file) - std::chrono::minutes(1));

  const auto checkpoint = open_weights(container == "gguf" ? file : folder.path());
  const TensorInfo* tensor = checkpoint->find({weights.tensor});
  ASSERT_NE(tensor, nullptr);
  std::array<std::byte, 8> start{};
  checkpoint->read(*tensor, 0, start);
  checkpoint->require_unchanged();

  change_file(file, how, weights.content);
  test::expect_error([&] { checkpoint->require_unchanged(); }, {weights.name, "changed", "start again"});
  // An open file that has only lost its name still gives its old bytes.
  if (how == "overwritten" || how == "truncated")
    test::expect_error([&] { checkpoint->read(*tensor, 0, start); }, {weights.name, "changed"});
}

INSTANTIATE_TEST_SUITE_P(, ChangedFile,
                         testing::Combine(testing::Values("safetensors", "gguf", "unmerged"),
                                          testing::Values("overwritten", "truncated", "replaced", "removed")));

}  // namespace
}  // namespace tandem
