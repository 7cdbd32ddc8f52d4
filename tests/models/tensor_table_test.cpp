// Holds the loader against listings of every tensor of the real checkpoints.

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <ranges>
#include <set>

#include "checkpoint/dummy.h"
#include "checkpoint/layer_names.h"
#include "checkpoint/model_files.h"
#include "models/leftovers.h"
#include "models/registry.h"
#include "support/data.h"

namespace tandem {
namespace {

std::vector<int64_t> numbers_in(std::string text) {
  std::ranges::replace_if(text, [](char c) { return c == ':' || c == ',' || c == '-'; }, ' ');
  std::istringstream words(text);
  return {std::istream_iterator<int64_t>(words), {}};
}

// `range` is "first:last[:step]", or "-" for a name without the placeholder.
std::vector<std::string> expand(const std::string& name, const std::string& placeholder, const std::string& range) {
  const std::vector<int64_t> bounds = numbers_in(range);
  if (bounds.empty()) return {name};
  std::vector<std::string> names;
  for (int64_t i = bounds[0]; i <= bounds[1]; i += bounds.size() > 2 ? bounds[2] : 1) {
    names.push_back(std::string(name).replace(name.find(placeholder), placeholder.size(), std::to_string(i)));
  }
  return names;
}

class TableCheckpoint final : public Checkpoint {
 public:
  explicit TableCheckpoint(const std::filesystem::path& table) {
    std::istringstream rows(test::read_file(table));
    rows.ignore(1000, '\n');
    for (std::string name, layers, experts, dtype, shape; rows >> name >> layers >> experts >> dtype >> shape;) {
      for (const std::string& in_layer : expand(name, "{L}", layers)) {
        for (const std::string& stored : expand(in_layer, "{E}", experts)) {
          const std::string full = text_model_name(stored);
          tensors[full] = {full, dtype, numbers_in(shape), "table"};
          unused_.insert(full);
        }
      }
    }
  }

  // What the model calls published is what dummy weights are made as, so it has to match too.
  const TensorInfo* find(const TensorSpec& published) override {
    const auto found = tensors.find(published.name);
    if (found == tensors.end()) return nullptr;
    EXPECT_EQ(published.dtype, found->second.dtype) << published.name;
    EXPECT_EQ(published.shape, found->second.shape) << published.name;
    unused_.erase(published.name);
    return &found->second;
  }
  [[nodiscard]] bool contains(const std::string& name) const override { return tensors.contains(name); }
  [[nodiscard]] Container container() const override { return Container::kSafetensors; }
  [[nodiscard]] std::vector<std::string> unused() const override { return {unused_.begin(), unused_.end()}; }
  void read(const TensorInfo& tensor, uint64_t /*offset*/, std::span<std::byte> /*destination*/) const override {
    ADD_FAILURE() << tensor.name << " was read while the model was only being declared";
  }
  [[nodiscard]] std::string location() const override { return "table"; }

  std::map<std::string, TensorInfo> tensors;

 private:
  std::set<std::string> unused_;
};

// Figures that were worked out from the published files.
struct Published {
  const char* name;
  const char* folder;
  const char* drafts;  // how the names of the draft layers' tensors start
  int experts;
  double expert_bytes;
  double other_bytes;
  int cache_bytes_per_token;
  const char* config = "config.json";
  const char* table = "tensors.tsv";
  const char* quantization = nullptr;  // where the config at hand is another release's
  double table_bytes = 0;
};

void PrintTo(const Published& model, std::ostream* stream) { *stream << model.name; }

Config config_of(const Published& published) {
  Config config = text_model_config(Config::load(test::outside_data(published.folder) / published.config));
  if (published.quantization == nullptr) return config;
  return config.with_section("quantization_config", Config::parse(published.quantization, "test"));
}

using TensorTable = testing::TestWithParam<Published>;

TEST_P(TensorTable, EveryTensorIsUsedOrIsADraftLayers) {
  const Published& published = GetParam();
  const std::filesystem::path folder = test::outside_data(published.folder);
  if (!exists(folder)) GTEST_SKIP() << folder << " is absent";
  TableCheckpoint checkpoint(folder / published.table);
  const Config config = config_of(published);
  ModelParts parts(checkpoint, checkpoint, {});
  const auto model = build_model(config, parts);

  const Leftovers leftovers(config, checkpoint.unused());
  std::ptrdiff_t drafts = 0;
  for (const std::string& tensor : checkpoint.unused()) {
    if (tensor.starts_with("vision_tower.") || tensor.starts_with("mm_projector.") ||
        tensor.starts_with("model.visual.") || tensor.starts_with("vision.") || tensor.starts_with("aligner.") ||
        tensor.starts_with("image_")) {
      ASSERT_EQ(leftovers.judge(tensor), Leftover::kVision) << tensor;
      continue;
    }
    const bool is_draft = tensor.starts_with(published.drafts);
    ASSERT_TRUE(is_draft || tensor.ends_with("inv_freq") || tensor.ends_with("weight_shape") ||
                tensor.ends_with("bias_vl"))
        << tensor;
    ASSERT_EQ(leftovers.judge(tensor), is_draft ? Leftover::kDraft : Leftover::kRedundant) << tensor;
    drafts += is_draft ? 1 : 0;
  }
  EXPECT_EQ(drafts, std::ranges::count_if(checkpoint.tensors, [&](const auto& entry) {
              return entry.first.starts_with(published.drafts);
            }));
  EXPECT_EQ(parts.experts.gpu_order().size(), published.experts);
  // Packing adds only a copy of FP8's block scales for each panel.
  const double allowed = parts.experts.formats().contains(Format::kFp8) ? 0.003 : 0;
  EXPECT_NEAR(parts.experts.largest_expert_bytes(), published.expert_bytes, allowed * published.expert_bytes);
  EXPECT_NEAR(parts.weights.bytes(), published.other_bytes, 0.005 * published.other_bytes);
  double table_bytes = 0;
  for (const NgramTable& table : parts.ngram_tables) table_bytes += table.file_bytes();
  EXPECT_NEAR(table_bytes, published.table_bytes, 0.01e9);
  EXPECT_EQ(parts.state.page_bytes(), static_cast<size_t>(published.cache_bytes_per_token) * kPageTokens);
}

TEST_P(TensorTable, ADraftHeadUsesItsTensors) {
  const Published& published = GetParam();
  const std::filesystem::path folder = test::outside_data(published.folder);
  if (!exists(folder)) GTEST_SKIP() << folder << " is absent";
  TableCheckpoint checkpoint(folder / published.table);
  const Config config = config_of(published);
  ModelParts parts(checkpoint, checkpoint, {});
  parts.wants_draft_head = true;
  const auto model = build_model(config, parts);
  const auto is_draft = [&](const std::string& tensor) { return tensor.starts_with(published.drafts); };
  EXPECT_EQ(model->draft_head() != nullptr, std::ranges::any_of(checkpoint.tensors | std::views::keys, is_draft));
  for (const std::string& tensor : checkpoint.unused()) {
    const auto is_named = [&](std::string_view part) { return tensor.find(part) != std::string::npos; };
    // The first two are copies of the model's own.
    constexpr std::array kUnused{"embed_tokens.weight", "shared_head.head.", "confidence_head.proj.weight", "bias_vl"};
    EXPECT_TRUE(!is_draft(tensor) || std::ranges::any_of(kUnused, is_named)) << tensor;
  }
}

TEST(RealShapes, Glm45InNvfp4DividesEvenlyOverUpToEightRanks) {
  const auto file = test::outside_data("glm-4.5/config.reconstructed.json");
  if (!exists(file)) GTEST_SKIP() << file << " is absent";
  const Config config =
      Config::load(file).with_section("quantization_config", Config::parse(R"({"quant_algo": "NVFP4"})", "test"));
  const auto checkpoint = make_dummy_checkpoint();
  for (const int ranks : {1, 2, 4, 8}) {
    ModelParts parts(*checkpoint, *checkpoint, {}, {ranks - 1, ranks});
    const auto model = build_model(config, parts);
    EXPECT_EQ(parts.experts.ram_table(0).shapes[0].down.columns, 1536 / ranks);
    EXPECT_EQ(parts.state.page_bytes(), size_t{376'832} * kPageTokens / ranks);
    EXPECT_EQ(model->vocabulary().lm_head().rows, 151'552 / ranks);
  }
}

constexpr const char* kFp8ByRow = R"({"quant_method": "compressed-tensors", "config_groups": {"group_0": {
    "weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}}})";

INSTANTIATE_TEST_SUITE_P(
    , TensorTable,
    testing::Values(
        Published{"V4Flash", "deepseek-v4-flash", "mtp.", 43 * 256, 13'369'344, 8.85e9, 6880},
        Published{"V4Flash0731", "deepseek-v4-flash-0731", "mtp.", 43 * 256, 13'369'344, 8.85e9, 6880},
        Published{"V32", "deepseek-v3.2", "model.layers.61.", 58 * 256, 44'050'944, 19.96e9, 70'272 + 61 * 256},
        Published{"R1", "deepseek-v3", "model.layers.61.", 58 * 256, 44'050'944, 19.08e9, 70'272, "config.r1.json"},
        Published{"KimiK2", "kimi-k2", "model.layers.61.", 60 * 384, 44'050'944, 14.24e9, 70'272},
        // Each expert's three weight_shape tensors, of 8 bytes, are not kept.
        Published{"KimiK26", "kimi-k2.5", "model.layers.61.", 60 * 384, 24'772'632 - 24, 23.44e9, 70'272, "config.json",
                  "tensors.k2.6.tsv"},
        Published{"Glm52", "glm-5", "model.layers.78.", 75 * 256, 37'757'952, 20.63e9, 89'856 + 21 * 256,
                  "config.5.3-fp8.json", "tensors.5.2-fp8.tsv"},
        Published{"Qwen36", "qwen3.5", "mtp.", 40 * 256, 6'291'456, 4.90e9, 20'480, "config.35b-a3b.json",
                  "tensors.3.6-35b-a3b.tsv"},
        Published{"FlashNext", "qwen3.8-flash-next", "mtp.", 48 * 512, 9'830'400, 9.90e9, 24'576 + 768, "config.json",
                  "tensors.tsv", nullptr, 102.40e9},
        // The 90 matrices of its hyper-connections are widened to FP32.
        Published{"Glm53Flash", "glm-5.3-flash", "model.layers.45.", 42 * 288, 25'171'968,
                  15.23e9 + 90 * 24 * 16384 * 2, 11'264 + 704},
        // Each row of its 6.8 GB of FP8 gets a copy of its blocks' scales. The cache is BF16, and 2.5 entries a token.
        Published{"V41", "deepseek-v4.1-flash", "mtp.", 40 * 384, 18'800'640, 9.85e9 + 6.8e9 / 32, 5 * (512 + 128),
                  "config.json", "tensors.tsv", nullptr, 202.76e9},
        Published{"MiniMaxM2", "minimax-m2", "model.layers.62.", 62 * 256, 14'159'232, 5.39e9, 253'952},
        Published{"MiniMaxM27", "minimax-m2", "model.layers.62.", 62 * 256, 14'159'232, 5.39e9, 253'952,
                  "config.m2.7.json"},
        Published{"Glm45Fp8", "glm-4.5", "model.layers.92.", 89 * 160, 23'625'728, 18.47e9, 376'832,
                  "config.reconstructed.json", "tensors.fp8.tsv", kFp8ByRow}),
    testing::PrintToStringParamName());

}  // namespace
}  // namespace tandem
