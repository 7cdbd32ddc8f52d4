// Pieces of DeepSeek-V4-Flash-0731's real weights, with outputs that others worked out from the official equations.

#include <algorithm>
#include <cmath>

#include "backend/cpu/kernels.h"
#include "backend/fixture.h"
#include "support/data.h"

namespace tandem::test {
namespace {

class RealSlices : public BackendTest {
 protected:
  void SetUp() override {
    if (!exists(folder)) GTEST_SKIP() << folder << " is absent";
    BackendTest::SetUp();
  }

  template <class T>
  std::vector<T> read(const std::string& name) {
    const std::string bytes = read_file(folder / name);
    std::vector<T> values(bytes.size() / sizeof(T));
    std::memcpy(values.data(), bytes.data(), bytes.size());
    return values;
  }

  Floats read_bf16(const std::string& name) {
    Floats values;
    for (const Bf16 value : read<Bf16>(name)) values.push_back(to_float(value));
    return values;
  }

  static std::vector<double> part(const Floats& values, int first, int count) {
    return {values.begin() + first, values.begin() + first + count};
  }

  static Floats in_bf16(Floats values) {
    for (float& value : values) value = nearest_bf16(value);
    return values;
  }

  // The official kernels round their input to E4M3. Tandem's do not, so the test does it for them.
  Floats official_product(const TestMatrix& matrix, Floats x) {
    for (auto run = x.begin(); run != x.end(); run += 128) {
      const auto [low, high] = std::minmax_element(run, run + 128);
      const float scale = e4m3().scale_for(std::max(-*low, *high));
      std::transform(run, run + 128, run, [&](float value) { return e4m3().round(value, scale); });
    }
    const Matrix weights = upload_matrix(matrix);
    const Rows input = upload_rows(x, matrix.columns);
    const Rows out = poisoned_rows(1, matrix.rows);
    backend->run([&] { backend->linear(weights, input, out); });
    return download_rows(out);
  }

  std::filesystem::path folder = outside_data("deepseek-v4-flash-0731/real_slices");
};

TEST_P(RealSlices, Fp8ProductIsExact) {
  TestMatrix matrix{Format::kFp8, 8, 4096, read<std::byte>("v2_wq_a_real/weight-rows0-8.e4m3.bin"), {}, {}, 128};
  for (const uint8_t code : read<uint8_t>("v2_wq_a_real/weight-scale-row0.e8m0.bin")) {
    matrix.scales.push_back(std::ldexp(1.0F, code - 127));
  }
  EXPECT_EQ(in_bf16(official_product(matrix, read_bf16("v2_wq_a_real/input.bf16.bin"))),
            read_bf16("v2_wq_a_real/expected.bf16.bin"));
}

TEST_P(RealSlices, ExpertActivationAndFp4Product) {
  Floats gate_up = read<float>("v4_routed_expert_real/gate-clamped.f32.bin");
  for (const float up : read<float>("v4_routed_expert_real/up-clamped.f32.bin")) gate_up.push_back(up);
  Floats hidden(2048);
  // A GPU rounds the activations within its next product, where they cannot be seen.
  cpu::choose_kernels(on_gpu() ? "reference" : GetParam())
      .swiglu(gate_up.data(), &gate_up[2048], 10, 2048, hidden.data());
  const float routing_weight = read<float>("v3_router_real/learned-weights.f32.bin")[0];
  for (float& value : hidden) value *= routing_weight;
  const Floats expected_hidden = read_bf16("v4_routed_expert_real/hidden-after-route.bf16.bin");
  EXPECT_EQ(in_bf16(hidden), expected_hidden);

  const TestMatrix matrix{Format::kMxfp4, 8, 2048, read<std::byte>("v4_routed_expert_real/w2-rows0-8.fp4.bin"),
                          read<std::byte>("v4_routed_expert_real/w2-scale-rows0-8.e8m0.bin")};
  const Floats actual = official_product(matrix, expected_hidden);
  const Floats expected = read_bf16("v4_routed_expert_real/expected-out8.bf16.bin");
  if (rounds_inputs_to_int8(Format::kMxfp4)) {
    EXPECT_LT(relative_error(actual, part(expected, 0, 8)), 0.015);  // these round the input again, to int8
  } else {
    EXPECT_EQ(in_bf16(actual), expected);
  }
}

TEST_P(RealSlices, RouterPicksTheSameExpertsWithTheSameWeights) {
  const Matrix gate =
      upload_matrix({Format::kBf16, 256, 4096, read<std::byte>("v3_router_real/layer3-gate-weight.bf16.bin")});
  const Router router{RouterScore::kSqrtSoftplus, 6, true, 1.5F,
                      upload(read<float>("v3_router_real/layer3-gate-bias.f32.bin"))};
  const Rows input = upload_rows(read_bf16("v3_router_real/input.bf16.bin"), 4096);
  const Rows logits = poisoned_rows(1, 256);
  const Step step{upload(std::vector<StepToken>(1)), 1};
  Pick* picks = upload(std::vector<Pick>(6));
  backend->run([&] {
    backend->linear(gate, input, logits);
    backend->route(step, router, logits, picks);
  });
  const std::vector<Pick> actual = download(picks, 6);
  for (int i = 0; i < 6; ++i) {
    EXPECT_EQ(actual[i].expert, read<int32_t>("v3_router_real/learned-ids.u32.bin")[i]);
    EXPECT_NEAR(actual[i].weight, read<float>("v3_router_real/learned-weights.f32.bin")[i], 2e-7);
  }
}

TEST_P(RealSlices, HyperConnectionMixesCollapsesAndExpands) {
  const HyperConnection connection{upload(read<float>("v3_mhc_real/hc_attn_fn.f32.bin")),
                                   upload(read<float>("v3_mhc_real/hc_attn_base.f32.bin")),
                                   upload(read<float>("v3_mhc_real/hc_attn_scale.f32.bin")),
                                   kHyperMixes,
                                   20,
                                   1e-6F,
                                   1e-6F,
                                   upload(Floats(4096, 1))};
  const Rows residuals = upload_rows(read_bf16("v3_mhc_real/residual.bf16.bin"), kResiduals * 4096);
  const Rows branch = upload_rows(read_bf16("v3_mhc_real/branch.bf16.bin"), 4096);
  const Rows mixes = poisoned_rows(1, kHyperMixes);
  const Rows collapsed = poisoned_rows(1, 4096);
  backend->run([&] { backend->mix_residuals({}, connection, residuals, mixes, collapsed); });
  const Floats diagnostics = read<float>("v3_mhc_real/expected-diagnostics.f32.bin");
  EXPECT_LT(relative_error(download_rows(mixes), part(diagnostics, kHyperMixes, kHyperMixes)), 2e-6);
  const Rows next = poisoned_rows(1, 4096);
  backend->run([&] { backend->mix_residuals(branch, connection, residuals, mixes, next); });
  EXPECT_EQ(in_bf16(download_rows(residuals)), read_bf16("v3_mhc_real/expected-post.bf16.bin"));

  // The stored result is in BF16, and from before the norm.
  std::vector<double> expected = part(read_bf16("v3_mhc_real/expected-pre.bf16.bin"), 0, 4096);
  double squares = 0;
  for (const double value : expected) squares += value * value;
  for (double& value : expected) value /= std::sqrt(squares / 4096 + 1e-6);
  EXPECT_LT(relative_error(download_rows(collapsed), expected), 0x1p-8);
}

TANDEM_ON_EVERY_BACKEND(RealSlices);

}  // namespace
}  // namespace tandem::test
