#include "checkpoint/gguf/file_names.h"

#include <gtest/gtest.h>

#include <algorithm>

namespace tandem {
namespace {

TEST(GgufFileNames, GiveTheNamesThatPublishersUse) {
  const std::pair<std::string, std::string> cases[] = {
      {"Qwen3.5-35B-A3B-Q4_K_M.gguf", "Q4_K_M"},
      {"UD-IQ2_XXS/GLM-5-UD-IQ2_XXS-00003-of-00006.gguf", "UD-IQ2_XXS"},
      {"Qwen_Qwen3-30B-A3B-bf16/Qwen_Qwen3-30B-A3B-bf16-00001-of-00002.gguf", "bf16"},
      {"MiniMax-M2.i1-IQ4_XS.gguf", "IQ4_XS"},
      {"Cloud-Q8_0.gguf", "Q8_0"},
      {"Qwen3-Next-80B-MXFP4_MOE.gguf", "MXFP4_MOE"},
      {"qwen2.5-7b-instruct-q5_k_m-00002-of-00002.gguf", "q5_k_m"},
      {"DeepSeek-R1-UD-TQ1_0.gguf", "UD-TQ1_0"},
      {"Model-IQ4_XS-imatrix.gguf", "IQ4_XS-imatrix"},
      {"Q6_K/model.gguf", "Q6_K/model"},
      {"QwQ-32B.gguf", "QwQ-32B"}};
  for (const auto& [file, name] : cases) {
    const std::vector<GgufVariant> variants = gguf_variants({&file, 1});
    ASSERT_EQ(variants.size(), 1) << file;
    EXPECT_EQ(variants[0].name, name);
    EXPECT_EQ(std::ranges::count(variants[0].files, file), 1);
  }
}

TEST(GgufFileNames, LeaveOutWhatIsNoModel) {
  const std::vector<std::string> files{"mmproj-F16.gguf",     "Model.mmproj-Q8_0.gguf", "Model-imatrix.gguf",
                                       "mtp-Model-Q8_0.gguf", "Model-Q4_0.gguf.part1",  "config.json"};
  EXPECT_TRUE(gguf_variants(files).empty());
}

}  // namespace
}  // namespace tandem
