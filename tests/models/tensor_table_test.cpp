// Holds the loader against listings of every tensor of the real checkpoints.

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "models/model.h"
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
        for (const std::string& full : expand(in_layer, "{E}", experts)) {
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
  [[nodiscard]] std::vector<std::string> unused() const override { return {unused_.begin(), unused_.end()}; }
  void read(const TensorInfo& tensor, uint64_t /*offset*/, std::span<std::byte> /*destination*/) const override {
    ADD_FAILURE() << tensor.name << " was read while the model was only being declared";
  }
  [[nodiscard]] std::string location() const override { return "table"; }

  std::map<std::string, TensorInfo> tensors;

 private:
  std::set<std::string> unused_;
};

void expect_v4_table(const std::string& name, size_t tensor_count) {
  const std::filesystem::path folder = test::outside_data(name);
  if (!exists(folder)) GTEST_SKIP() << folder << " is absent";
  TableCheckpoint checkpoint(folder / "tensors.tsv");
  ASSERT_EQ(checkpoint.tensors.size(), tensor_count);
  const Config config = Config::load(folder / "config.json");
  ModelParts parts(checkpoint, checkpoint, {});
  const auto model = find_family(config)(config, parts);

  const std::vector<std::string> unused = checkpoint.unused();
  EXPECT_EQ(std::ssize(unused), std::ranges::count_if(checkpoint.tensors, [](const auto& entry) {
              return entry.first.starts_with("mtp.");
            }));
  for (const std::string& tensor : unused) ASSERT_EQ(model->judge_leftover(tensor), Leftover::kDraft) << tensor;
  // The published sizes: packing adds nothing to an expert.
  EXPECT_EQ(parts.experts.gpu_order().size(), 43 * 256);
  EXPECT_EQ(parts.experts.largest_expert_bytes(), 13'369'344);
  EXPECT_NEAR(parts.weights.bytes(), 8.85e9, 0.02e9);
  EXPECT_EQ(parts.state.page_bytes(), 6880 * kPageTokens);
}

TEST(TensorTable, DeepseekV4Flash) { expect_v4_table("deepseek-v4-flash", 69'187); }

TEST(TensorTable, DeepseekV4Flash0731) { expect_v4_table("deepseek-v4-flash-0731", 72'317); }

}  // namespace
}  // namespace tandem
