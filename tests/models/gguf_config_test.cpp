// What a GGUF's metadata and tensors make of its config.

#include <gtest/gtest.h>

#include "models/chat_defaults.h"
#include "models/model_config.h"
#include "models/rope_config.h"
#include "support/expect_error.h"
#include "support/gguf_file.h"

namespace tandem {
namespace {

class GgufConfig : public testing::Test {
 protected:
  // A file with tensors of that many ordinary layers, and then of that many draft layers.
  void describe(const std::string& architecture, int block_count, int layers, int drafts = 0) {
    file_ = {{{"general.architecture", architecture}, {architecture + ".block_count", 1.0 * block_count}},
             {{"token_embd.weight", {0}}}};
    for (int layer = 0; layer < layers + drafts; ++layer)
      file_.tensors[fmt::format("blk.{}.attn_norm.weight", layer)] = {1};
    if (drafts > 0) file_.tensors[fmt::format("blk.{}.nextn.enorm.weight", layers)] = {1};
  }
  [[nodiscard]] std::filesystem::path written() const {
    folder_.write("model.gguf", file_.bytes());
    return folder_.path() / "model.gguf";
  }
  [[nodiscard]] Config config() const { return read_model_config(written()); }

  test::TempFolder folder_;
  test::GgufFile file_;
};

TEST_F(GgufConfig, TheTensorsSayWhetherTheBlockCountIncludesDrafts) {
  struct Counts {
    int block_count, announced_drafts, layers, drafts, expected;
  };
  for (const Counts& counts : {
           Counts{43, 1, 43, 0, 43},  // the draft is announced, but neither counted nor there
           Counts{44, 1, 43, 0, 43},  // counted, but left out
           Counts{44, 1, 43, 1, 43},
           Counts{43, 1, 43, 1, 43},  // there, but not counted
           Counts{44, 0, 43, 1, 43},  // there, but not announced
           Counts{46, 3, 43, 3, 43},
           // These files do not match their counts, and loading then finds tensors missing or left over.
           Counts{43, 0, 42, 0, 43},
           Counts{44, 1, 41, 0, 43},
           Counts{44, 1, 41, 3, 43},
           Counts{42, 0, 43, 0, 42},
       }) {
    describe("glm4moe", counts.block_count, counts.layers, counts.drafts);
    file_.metadata["glm4moe.nextn_predict_layers"] = 1.0 * counts.announced_drafts;
    EXPECT_EQ(config().number("num_hidden_layers"), counts.expected)
        << counts.block_count << " blocks, " << counts.layers << " layers, " << counts.drafts << " drafts";
  }
}

TEST_F(GgufConfig, AFactorWithoutATypeStillScales) {
  for (const char* key : {"llama.rope.scaling.factor", "llama.rope.scale_linear"}) {
    describe("llama", 1, 1);
    file_.metadata[key] = 4.0;
    EXPECT_EQ(rope_section(config()).text("rope_type"), "linear");
    EXPECT_EQ(rope_section(config()).number("factor"), 4);
  }
  file_.metadata["llama.rope.scaling.yarn_beta_fast"] = 32.0;
  EXPECT_EQ(rope_section(config()).text("rope_type"), "yarn");
  file_.metadata["llama.rope.scaling.type"] = "none";
  EXPECT_FALSE(rope_section(config()).has("factor"));
}

TEST_F(GgufConfig, SettingsThatAreNotUnderstoodAreRefused) {
  for (const char* key :
       {"llama.rope.scaling.alpha", "llama.rope.scaling.attn_factor", "llama.rope.novelty", "llama.attention.scale",
        "llama.attention.sliding_window", "llama.logit_scale", "general.quantization_version"}) {
    describe("llama", 1, 1);
    file_.metadata[key] = 3.0;
    test::expect_error([&] { (void)config(); }, {key, "model.gguf"});
  }
}

TEST_F(GgufConfig, RopeFreqsDivideTheFrequenciesUntilAnOverrideNamesAnotherScaling) {
  describe("llama", 1, 1);
  file_.metadata["llama.context_length"] = 64.0;
  file_.tensors["rope_freqs.weight"] = {1, 8};
  const auto frequencies = [](const Config& own, int dimensions = 4) {
    return read_frequencies(own, rope_section(own), dimensions, 16).of_pair;
  };
  EXPECT_EQ(frequencies(config()), (std::vector{1.0F, 0.25F / 8}));
  EXPECT_EQ(frequencies(with_overrides(config(), R"({"rope_scaling": {"type": "linear", "factor": 2}})")),
            (std::vector{0.5F, 0.125F}));
  test::expect_error([&] { frequencies(config(), 6); }, {"rope_freqs.weight", "3 positive"});
  file_.tensors["rope_freqs.weight"] = {1, 0};
  test::expect_error([&] { frequencies(config()); }, {"rope_freqs.weight"});
}

TEST_F(GgufConfig, ChatDefaultsGoByTheArchitecture) {
  describe("deepseek4", 1, 1);
  EXPECT_TRUE(chat_defaults_of(written()).end_of_turn.empty());
  describe("deepseek2", 1, 1);
  EXPECT_EQ(chat_defaults_of(written()).end_of_turn, std::vector<std::string>{"<|im_end|>"});
  describe("granitemoe", 1, 1);
  EXPECT_EQ(chat_defaults_of(written()).sampling.number("temperature"), 0.7);
  file_.metadata["general.sampling.temp"] = 0.25;
  EXPECT_EQ(chat_defaults_of(written()).sampling.number("temperature"), 0.25);
}

}  // namespace
}  // namespace tandem
