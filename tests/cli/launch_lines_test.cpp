#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>

#include "chat/templates/markup.h"
#include "engine/startup/checkpoint_checks.h"
#include "parse.h"
#include "support/data.h"

namespace tandem {
namespace {

using test::expect_refusal;
using test::Names;
using test::parse;

TEST(LaunchLine, DeepSeekV4OnOneGpu) {
  setenv("HOME", "/home/user", 1);
  const Settings settings = parse(R"(
    --host ::0 --port 30000 --model deepseek-ai/DeepSeek-V4-Flash
    --kt-weight-path ~/.cache/huggingface/hub/models--deepseek-ai--DeepSeek-V4-Flash --kt-method MXFP4
    --kt-num-gpu-experts 120 --kt-cpuinfer 24 --kt-threadpool-count 1 --kt-gpu-prefill-token-threshold 4096
    --kt-enable-dynamic-expert-update --tensor-parallel-size 1 --context-length 16384 --attention-backend flashinfer
    --mem-fraction-static 0.85 --chunked-prefill-size 2048 --max-prefill-tokens 2048 --max-running-requests 2
    --watchdog-timeout 1200 --disable-shared-experts-fusion --trust-remote-code --cuda-graph-bs 1 --cuda-graph-max-bs 1
    --disable-radix-cache --skip-server-warmup)");
  EXPECT_EQ(settings.host, "::0");
  EXPECT_EQ(settings.model, "deepseek-ai/DeepSeek-V4-Flash");
  EXPECT_EQ(settings.expert_weights, "/home/user/.cache/huggingface/hub/models--deepseek-ai--DeepSeek-V4-Flash");
  const EngineOptions& engine = settings.engine;
  EXPECT_EQ(engine.expert_method, "MXFP4");
  EXPECT_EQ(engine.gpu_experts_per_layer, 120);
  EXPECT_EQ(engine.threads, 24);
  EXPECT_EQ(engine.context_length, 16384);
  EXPECT_EQ(engine.gpu_memory_fraction, 0.85);
  EXPECT_EQ(engine.step_tokens, 2048);
  EXPECT_EQ(engine.max_running_requests, 2);
  EXPECT_EQ(engine.watchdog_seconds, 1200);
  EXPECT_EQ(settings.gpu_flags, (Names{"--kt-num-gpu-experts", "--tensor-parallel-size", "--mem-fraction-static"}));
  EXPECT_EQ(settings.idle_flags,
            (Names{"--kt-gpu-prefill-token-threshold", "--kt-enable-dynamic-expert-update", "--attention-backend",
                   "--max-prefill-tokens", "--disable-shared-experts-fusion", "--trust-remote-code", "--cuda-graph-bs",
                   "--cuda-graph-max-bs", "--skip-server-warmup"}));
  EXPECT_FALSE(engine.prefix_cache);
}

TEST(LaunchLine, DeepSeekV32WithConvertedExperts) {
  const Settings settings = parse(R"(
    --host 0.0.0.0 --port 31666 --model /nas/DeepSeek-V3.2 --kt-weight-path /models/deepseek-v3.2-INT4 --kt-cpuinfer 30
    --kt-threadpool-count 4 --kt-num-gpu-experts 4 --attention-backend triton --trust-remote-code
    --mem-fraction-static 0.7 --chunked-prefill-size 2048 --max-running-requests 16 --max-total-tokens 8192
    --served-model-name DeepSeek-V3.2 --enable-mixed-chunk --tensor-parallel-size 2 --enable-p2p-check
    --disable-shared-experts-fusion --kt-method AMXINT4)");
  EXPECT_EQ(settings.port, 31666);
  EXPECT_EQ(settings.served_name, "DeepSeek-V3.2");
  EXPECT_EQ(settings.engine.ranks, 2);
  EXPECT_EQ(settings.engine.max_total_tokens, 8192);
}

TEST(LaunchLine, MiniMaxInFp8) {
  const Settings settings = parse(R"(
    --host 0.0.0.0 --port 31666 --model /models/MiniMax-M2.1 --kt-weight-path /models/MiniMax-M2.1 --kt-cpuinfer 60
    --kt-threadpool-count 2 --kt-num-gpu-experts 24 --kt-method FP8 --kt-gpu-prefill-token-threshold 4096
    --attention-backend flashinfer --trust-remote-code --mem-fraction-static 0.8 --chunked-prefill-size 8192
    --max-running-requests 16 --max-total-tokens 20000 --enable-mixed-chunk --tensor-parallel-size 2 --enable-p2p-check
    --served-model-name MiniMax-M2.1 --disable-shared-experts-fusion --fp8-gemm-backend triton)");
  EXPECT_EQ(settings.engine.threads, 60);
  EXPECT_EQ(settings.idle_flags.back(), "--fp8-gemm-backend");
}

TEST(LaunchLine, GlmOnFourGpus) {
  const Settings settings = parse(R"(
    --model-path iAzure/GLM-4.5-NVFP4 --quantization modelopt_fp4 --tp 4
    --model-loader-extra-config '{"enable_multithread_load": true, "num_threads": 8}')");
  EXPECT_EQ(settings.model, "iAzure/GLM-4.5-NVFP4");
  EXPECT_EQ(settings.engine.quantization, "modelopt_fp4");
  EXPECT_EQ(settings.engine.ranks, 4);
  EXPECT_EQ(settings.idle_flags, Names{"--model-loader-extra-config"});
}

bool mentions(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

// What start-up says of a line before it opens a file. Empty if it goes on.
std::string early_refusal(const std::string& line) {
  try {
    const Settings settings = parse(line);
    choose_markup(nullptr, nullptr, settings.reasoning_parser, settings.call_parser);
    converted_bits(settings.engine);
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

bool names_a_served_family(std::string_view line) {
  constexpr std::array kServed{"DeepSeek-V", "deepseek-v", "DeepSeek-R1", "DeepSeek-Math",   "Kimi-K2",
                               "GLM-5",      "Qwen3.5",    "Qwen3.6",     "Qwen3-Next",      "Qwen3-Coder-Next",
                               "kimi-k2-",   "kimi-base",  "MiniMax-M2",  "minimax-m2",      "GLM-4.",
                               "Qwen3-30B",  "Qwen3-235B", "Llama-3.",    "Qwen3-Coder-30B", "Qwen3-Coder-480B"};
  return std::ranges::any_of(kServed, [&](const char* name) { return mentions(line, name); }) &&
         !mentions(line, "GLM-4.5V") && !mentions(line, "GLM-4.7-Flash") && !mentions(line, "GLM-5.3-Flash");
}

TEST(LaunchLine, EveryPublishedOneIsTakenOrRefusedWithItsRemedy) {
  struct Cause {
    std::string_view in_line;
    std::string_view remedy;
  };
  constexpr auto kCauses = std::to_array<Cause>({{"--enable-lora", "Merge the adapter"},
                                                 {"--dp 4", "behind SGLang's router"},
                                                 {"--dp 8", "behind SGLang's router"},
                                                 {"--kt-method GPTQ_INT4", "use the model's own weights"},
                                                 {"--tool-call-parser llama3", "leave it out"}});
  std::ifstream file(test::outside_data("launch-lines/lines.txt"));
  if (!file) GTEST_SKIP() << "needs the published launch lines";
  int taken = 0;
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with('#')) continue;
    const std::string refusal = early_refusal(line);
    EXPECT_FALSE(mentions(refusal, "Unknown flag") || mentions(refusal, "ambiguous")) << refusal;
    if (!names_a_served_family(line)) continue;
    taken += refusal.empty() ? 1 : 0;
    const auto explains = [&](const Cause& cause) {
      return mentions(line, cause.in_line) && mentions(refusal, cause.remedy);
    };
    EXPECT_TRUE(refusal.empty() || std::ranges::any_of(kCauses, explains)) << line << "\ngave: " << refusal;
  }
  EXPECT_GT(taken, 50);
}

TEST(SglangFlags, ThatOnlyTuneItAreListedAsIdle) {
  const Settings settings = parse(R"(--ep 8 --page-size=32 --dtype bfloat16 --schedule-policy lpm --sleep-on-idle
    --nsa-prefill-backend tilelang --nsa-decode-backend=fa3 --dp 1 --nnodes 1 --enable-torch-compile --numa-node 0 1
    --disaggregation-mode null --hicache-write-policy write_back --port 7)");
  EXPECT_EQ(settings.idle_flags,
            (Names{"--ep-size", "--page-size", "--dtype", "--schedule-policy", "--sleep-on-idle",
                   "--nsa-prefill-backend", "--nsa-decode-backend", "--dp-size", "--nnodes", "--enable-torch-compile",
                   "--numa-node", "--disaggregation-mode", "--hicache-write-policy"}));
  EXPECT_EQ(settings.port, 7);
  EXPECT_FALSE(parse("--disable-decode-cuda-graph").engine.cuda_graphs);
  expect_refusal("--sleep-on-idle org/model", "belongs to no flag");
  expect_refusal("--hicache-sise 4", "Did you mean --hicache-size?");
}

TEST(SglangFlags, ThatChangeAnswersRepliesOrAccessAreRefusedWithARemedy) {
  for (const char* line : {"--enable-lora", "--lora-paths a=b c", "--kt-lora-path a", "--kt-expert-lora-path=a"})
    expect_refusal(line, "Merge the adapter");
  for (const char* line : {"--dp 2", "--dp-size=8", "--data-parallel-size 2", "--disaggregation-mode prefill"})
    expect_refusal(line, "router");
  for (const char* line : {"--nnodes 2", "--node-rank 1", "--pp-size 2"}) expect_refusal(line, "set --tp");
  for (const char* line : {"--ssl-keyfile a", "--ssl-certfile=a", "--admin-api-key a"})
    expect_refusal(line, "reverse proxy");
  for (const char* line : {"--dtype float16", "--enable-watermark", "--enable-multimodal", "--quantize-and-serve",
                           "--incremental-streaming-output", "--constrained-json-disable-any-whitespace"}) {
    expect_refusal(line, "Drop the flag");
  }
  expect_refusal("--base-gpu-id 4", "CUDA_VISIBLE_DEVICES");
  expect_refusal("--is-embedding", "Keep SGLang");
  EXPECT_FALSE(mentions(test::refusal_of("--admin-api-key=sesame"), "sesame"));
  EXPECT_FALSE(mentions(test::refusal_of("--ssl-keyfile-password=sesame"), "sesame"));
}

TEST(SglangFlags, LeaveShortPrefixesToTheFlagsInTheHelp) {
  const Settings settings = parse(R"(--mem-frac 0.5 --context 7 --max-running 3 --tensor 2 --tokenizer a --chat b
    --tool qwen --quant fp8 --speculative-algo NEXTN --trust --attention triton --grammar xgrammar)");
  EXPECT_EQ(std::tuple(settings.engine.gpu_memory_fraction, settings.engine.context_length,
                       settings.engine.max_running_requests, settings.engine.ranks),
            std::tuple(0.5, 7, 3, 2));
  EXPECT_EQ(std::tuple(settings.tokenizer, settings.chat_template, settings.call_parser, settings.engine.quantization),
            std::tuple("a", "b", "qwen", "fp8"));
  EXPECT_TRUE(settings.engine.drafts.insists_on_head);
  EXPECT_EQ(settings.idle_flags, (Names{"--trust-remote-code", "--attention-backend", "--grammar-backend"}));
}

}  // namespace
}  // namespace tandem
