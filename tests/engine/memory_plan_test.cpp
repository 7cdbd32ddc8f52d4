#include "engine/memory_plan.h"

#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "engine/memory_report.h"
#include "engine/step_size.h"

#include "base/error.h"

namespace tandem {
namespace {

constexpr size_t kGb = 1'000'000'000;
constexpr size_t kExpert = 13'369'344;
constexpr int kExperts = 43 * 256;

// DeepSeek-V4-Flash.
const MemoryNeeds kNeeds{.dense_weights = 8'850'000'000,
                         .experts = std::vector(kExperts, kExpert),
                         .expert_layers = 43,
                         .page = size_t{6880} * 128,
                         .slot = 18'000'000,
                         .snapshot = 7'196'000,
                         .activations = 2 * kGb,
                         .max_positions = 1 << 20};

MemoryOnHand machine(size_t ram_gb, size_t gpu_gb) { return {ram_gb * kGb, gpu_gb * kGb, gpu_gb * kGb}; }

size_t weights_and_state(const MemoryPlan& plan) {
  return kNeeds.dense_weights + plan.gpu_expert_bytes + plan.own_pages() * kNeeds.page + plan.slots * kNeeds.slot;
}

std::string refusal(const EngineOptions& options, const MemoryOnHand& on_hand) {
  try {
    plan_memory(options, kNeeds, on_hand);
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

TEST(Plan, ExpertsOnTheGpuNeedNoRam) {
  const MemoryPlan plan = plan_memory(
      {.gpu_experts_per_layer = 120, .gpu_memory_fraction = 0.85, .context_length = 16384, .max_running_requests = 2},
      kNeeds, machine(125, 150));
  EXPECT_EQ(plan.gpu_only_experts + plan.cache_slots, 120 * 43);
  EXPECT_EQ(plan.ram_expert_bytes, kExpert * (kExperts - plan.gpu_only_experts));
  EXPECT_NEAR(plan.ram_expert_bytes, 0.9 * 125 * kGb, kGb);
  EXPECT_EQ(plan.pages, 2 * 16384 / 128);
  EXPECT_EQ(plan.context_length, 16384);
}

TEST(Plan, WithNoFlagsExpertsFillTheGpuBesideALongContext) {
  const MemoryPlan plan = plan_memory({}, kNeeds, machine(256, 32));
  EXPECT_EQ(plan.context_length, 1 << 20);
  EXPECT_EQ(plan.cache_slots, plan_memory({.context_length = 4096}, kNeeds, machine(256, 32)).cache_slots);
  EXPECT_LE(plan.borrowed_pages * kNeeds.page, plan.gpu_expert_bytes + kNeeds.page);
  EXPECT_LE(weights_and_state(plan) + kNeeds.activations, 31 * kGb);
  EXPECT_GE(weights_and_state(plan) + kNeeds.activations, 30 * kGb);
}

TEST(Plan, AModelThatFitsTheGpuHasNoCacheAndNoCopyInRam) {
  const MemoryPlan plan = plan_memory({}, kNeeds, machine(16, 192));
  EXPECT_EQ(plan.gpu_only_experts, kExperts);
  EXPECT_EQ(plan.cache_slots, 0);
  EXPECT_EQ(plan.ram_expert_bytes, 0);
}

TEST(Plan, FlagsAreCaps) {
  const MemoryPlan plan = plan_memory(
      {.gpu_experts_per_layer = 200, .gpu_memory_fraction = 0.5, .max_total_tokens = 8000}, kNeeds, machine(256, 80));
  EXPECT_LE(weights_and_state(plan), 40 * kGb);
  EXPECT_GT(weights_and_state(plan) + kExpert, 40 * kGb);
  EXPECT_EQ(plan.context_length, 8000);
  EXPECT_EQ(plan_memory({.gpu_experts_per_layer = 1, .gpu_experts_ratio = 0.25}, kNeeds, machine(256, 80)).cache_slots,
            kExperts / 4);
}

TEST(Plan, ThePrefixCacheTakesOnlyRamThatIsLeft) {
  EXPECT_NEAR(plan_memory({}, kNeeds, machine(256, 80)).prefixes.bytes, 8 * kGb, 0.01 * kGb);
  EXPECT_LT(plan_memory({}, kNeeds, machine(125, 80)).ram_bytes, 120 * kGb);
  EXPECT_NEAR(plan_memory({.prefix_ram_bytes = 50 * kGb}, kNeeds, machine(256, 80)).prefixes.snapshots, 5581, 1);
  EXPECT_NE(refusal({.prefix_ram_bytes = 50 * kGb}, machine(125, 80)).find("--hicache-size"), std::string::npos);
  EXPECT_FALSE(plan_memory({.prefix_ram_bytes = 0}, kNeeds, machine(256, 80)).prefixes.enabled);
}

TEST(Plan, TheHicacheRatioCountsTokensOfAttentionState) {
  const EngineOptions twice{.max_total_tokens = 65536, .prefix_ram_ratio = 2};
  EXPECT_EQ(plan_memory(twice, kNeeds, machine(256, 80)).prefixes.ram_pages * 128, 2 * 65536);
  EngineOptions sized = twice;
  sized.prefix_ram_bytes = 0;
  EXPECT_EQ(plan_memory(sized, kNeeds, machine(256, 80)).prefixes.ram_pages * 128, 2 * 65536);
  sized.prefix_ram_bytes = 50 * kGb;
  EXPECT_NEAR(plan_memory(sized, kNeeds, machine(256, 80)).prefixes.bytes, 50 * kGb, 0.01 * kGb);
  EXPECT_LT(plan_memory({.prefix_ram_ratio = 1e6}, kNeeds, machine(256, 80)).ram_bytes, 250 * kGb);
}

// With half a megabyte of activations for each token.
int step_tokens(const EngineOptions& options, const MemoryOnHand& on_hand) {
  const auto needs = [](int tokens) {
    std::vector all{kNeeds};
    all[0].activations = size_t{500'000} * tokens;
    return all;
  };
  return choose_step_tokens(options, needs, {&on_hand, 1});
}

TEST(Plan, StepsGrowOnlyAtTheExpertCachesCost) {
  EXPECT_EQ(step_tokens({}, machine(256, 80)), 16384);
  // Activations may take a fifth of the 15 GB that the dense weights leave.
  EXPECT_EQ(step_tokens({}, machine(256, 24)), 4096);
  EXPECT_EQ(step_tokens({.step_tokens = 600}, machine(256, 24)), 600);
  // With the experts' room fixed and not lent, a larger step would shorten the context.
  EXPECT_EQ(step_tokens({.gpu_experts_per_layer = 18, .deterministic = true}, machine(256, 24)), 2048);
}

std::string lowered(const EngineOptions& options) {
  const MemoryOnHand on_hand = machine(256, 80);
  std::string text;
  for (const std::string& line :
       lowered_limits(options, plan_memory(options, kNeeds, on_hand), step_tokens(options, on_hand))) {
    text += line.substr(0, line.find(',')) + ";";
  }
  return text;
}

TEST(Plan, SaysWhichLimitsItLowers) {
  EXPECT_EQ(lowered({}), "");
  EXPECT_EQ(lowered({.context_length = 1000,
                     .max_total_tokens = 2000,
                     .max_running_requests = 256,
                     .step_tokens = 8192,
                     .prefix_ram_ratio = 1.3}),
            "");
  EXPECT_EQ(lowered({.prefix_ram_bytes = 5 * kGb}), "");
  EXPECT_EQ(lowered({.context_length = 16384, .max_total_tokens = 8000}), "--context-length 16384 is lowered to 8000;");
  EXPECT_EQ(lowered({.context_length = 1024, .max_total_tokens = 8000, .max_running_requests = 2}),
            "--max-total-tokens 8000 is lowered to 2048;");
  EXPECT_EQ(lowered({.max_running_requests = 1024, .step_tokens = 131072}),
            "--max-running-requests 1024 is lowered to 256;--chunked-prefill-size 131072 is lowered to 16384;");
  EXPECT_EQ(lowered({.prefix_cache = false, .prefix_ram_bytes = 5 * kGb}), "--hicache-size 5 is lowered to 0;");
  EXPECT_EQ(lowered({.deterministic = true, .prefix_ram_ratio = 2}), "--hicache-ratio 2 is lowered to 0;");
  EXPECT_EQ(lowered({.prefix_ram_bytes = 1'000'000}), "--hicache-size 0.001 is lowered to 0 bytes;");
  EXPECT_TRUE(lowered({.prefix_ram_ratio = 1000}).starts_with("--hicache-ratio 1000 is lowered to "));
}

std::vector<MemoryPlan> plan_halves(const EngineOptions& options, const MemoryOnHand& first,
                                    const MemoryOnHand& second) {
  MemoryNeeds half = kNeeds;
  half.experts.assign(kExperts, kExpert / 2);
  return plan_ranks(options, std::vector{half, half}, std::vector{first, second});
}

TEST(Plan, EveryGpuAddsToTheCacheWhileRamHoldsOneCopy) {
  const MemoryPlan one = plan_memory({}, kNeeds, machine(256, 32));
  const MemoryPlan two = total_of(plan_halves({}, machine(256, 32), machine(256, 32)));
  EXPECT_NEAR(two.gpu_expert_bytes, 2 * one.gpu_expert_bytes, 0.1 * kGb);
  EXPECT_EQ(two.ram_expert_bytes, kExperts * kExpert);
  EXPECT_NEAR(two.prefixes.bytes, 8 * kGb, 0.02 * kGb);
}

TEST(Plan, RanksDivideTheRamAndGetTheSamePages) {
  const std::vector<MemoryPlan> plans = plan_halves({.gpu_experts_per_layer = 120}, machine(125, 80), machine(125, 48));
  EXPECT_EQ(plans[0].pages, plans[1].pages);
  EXPECT_EQ(plans[0].prefixes.snapshots, plans[1].prefixes.snapshots);
  EXPECT_LT(total_of(plans).ram_bytes, 125 * kGb);
  EXPECT_THROW(plan_halves({.dummy_weights = true}, machine(100, 24), machine(100, 24)), Error);
}

TEST(Plan, WhatFitsNowhereStaysOnDisk) {
  for (const MemoryOnHand& on_hand : {machine(120, 24), machine(64, 24), machine(16, 16), MemoryOnHand{64 * kGb}}) {
    const MemoryPlan plan = plan_memory({}, kNeeds, on_hand);
    EXPECT_EQ(plan.gpu_only_experts * kExpert + plan.ram_expert_bytes + plan.disk_expert_bytes, kExperts * kExpert);
    EXPECT_GT(plan.disk_experts, 0);
    EXPECT_NEAR(plan.ram_bytes, 0.95 * on_hand.ram, 0.05 * on_hand.ram);
    EXPECT_GE(plan.context_length, 65536);
    EXPECT_TRUE(plan.prefixes.enabled);
    if (on_hand.gpu_free) {
      EXPECT_LT(weights_and_state(plan) + kNeeds.activations, *on_hand.gpu_free);
    }
  }
  EXPECT_EQ(plan_memory({}, kNeeds, machine(140, 24)).disk_experts, 0);
  const MemoryPlan capped = plan_memory({.gpu_experts_ratio = 0, .ram_experts_ratio = 0.75}, kNeeds, machine(256, 24));
  EXPECT_EQ(capped.disk_experts, kExperts / 4);
}

TEST(Plan, EveryPlanStaysWithinItsMemoryAndKeepsItsContext) {
  std::mt19937 random(5);
  const auto sometimes = [&](auto value) { return random() % 3 == 0 ? std::optional(value) : std::nullopt; };
  MemoryNeeds needs = kNeeds;
  for (size_t index = 0; index < needs.experts.size(); index += 3) needs.experts[index] = kExpert * 3 / 4;
  const size_t all = std::reduce(needs.experts.begin(), needs.experts.end());
  for (int trial = 0; trial < 500; ++trial) {
    SCOPED_TRACE(trial);
    const MemoryOnHand on_hand = machine(24 + random() % 150, 20 + random() % 80);
    const EngineOptions options{.gpu_experts_per_layer = sometimes(static_cast<int>(random() % 256)),
                                .deterministic = random() % 5 == 0,
                                .context_length = sometimes(static_cast<int>(1 + random() % 900'000)),
                                .prefix_ram_bytes = sometimes(kGb)};
    MemoryPlan plan;
    try {
      plan = plan_memory(options, needs, on_hand);
    } catch (const Error& error) {  // the experts may just fill the RAM
      EXPECT_TRUE(std::string_view(error.what()).starts_with("--hicache-size")) << error.what();
      continue;
    }
    const size_t cache = plan.cache_slots * kExpert;
    EXPECT_EQ(plan.gpu_expert_bytes - cache + plan.ram_expert_bytes + plan.disk_expert_bytes, all);
    EXPECT_LE(plan.ram_bytes, on_hand.ram);
    EXPECT_LE(weights_and_state(plan) + std::max(cache, plan.borrowed_pages * needs.page) - cache + needs.activations,
              *on_hand.gpu_free - kGpuHeadroom);
    const int assured = options.gpu_experts_per_layer ? 4096 : kAgentContext;
    EXPECT_GE(plan.context_length, options.context_length.value_or(assured));
  }
}

TEST(Plan, ADeterministicServerLendsNothing) {
  MemoryNeeds needs = kNeeds;
  needs.spare_slots = 100;
  EXPECT_EQ(plan_memory({}, needs, machine(256, 24)).spare_slots, 100);
  const MemoryPlan plan = plan_memory({.deterministic = true}, needs, machine(256, 24));
  EXPECT_EQ(plan.spare_slots + plan.borrowed_pages, 0);
  EXPECT_GE(plan.context_length, 65536);
}

TEST(Plan, RefusesWithTheBytesNeeded) {
  EXPECT_NE(refusal({.dummy_weights = true}, machine(64, 24)).find("the experts need 147.17 GB"), std::string::npos);
  EXPECT_NE(refusal({}, machine(256, 8)).find("dense weights (8.85 GB)"), std::string::npos);
  EXPECT_NE(refusal({.dummy_weights = true}, {.ram = 128 * kGb}).find("of RAM"), std::string::npos);
  EXPECT_NE(refusal({}, {.ram = 10 * kGb}).find("of RAM"), std::string::npos);
  // 147.17 - (125 - 0.54) GB is 39.5 experts in each layer.
  EXPECT_NE(
      refusal({.dummy_weights = true, .gpu_experts_per_layer = 39}, machine(125, 80)).find("--kt-num-gpu-experts 40"),
      std::string::npos);
  EXPECT_EQ(refusal({.dummy_weights = true, .gpu_experts_per_layer = 40}, machine(125, 80)), "");
}

// Qwen3.5-122B: 36 layers have 64 heads of 128 by 128 floats, and 12 have 2 KB of keys and values for each token.
TEST(MemoryPlan, RecurrentStateGetsFewerSlotsAndSnapshots) {
  MemoryNeeds needs = kNeeds;
  needs.page = size_t{12} * 2048 * 128;
  needs.slot = needs.snapshot = size_t{36} * 64 * 128 * 128 * 4;
  needs.recurrent = true;
  const MemoryPlan plan = plan_memory({}, needs, machine(256, 24));
  EXPECT_EQ(plan.slots, 7);
  EXPECT_EQ(plan.prefixes.snapshots, 39);
  EXPECT_EQ(plan.prefixes.ram_pages * kPageTokens, 39 * 2048);
  EXPECT_EQ(plan_memory({}, needs, machine(256, 141)).slots, 32);
  EXPECT_EQ(plan_memory({.max_running_requests = 16}, needs, machine(256, 24)).slots, 16);
}

}  // namespace
}  // namespace tandem
