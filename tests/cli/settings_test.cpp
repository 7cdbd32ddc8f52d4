#include "cli/settings.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <iomanip>
#include <sstream>

#include "cli/flag_parser.h"
#include "support/data.h"
#include "support/temp_folder.h"

namespace tandem {
namespace {

using Names = std::vector<std::string_view>;

Settings parse(const std::string& line, Command command = Command::kServe) {
  std::istringstream stream(line);
  std::vector<std::string> words;
  for (std::string word; stream >> std::quoted(word, '\'');) words.push_back(word);
  return parse_settings(command, words);
}

void expect_refusal(const std::string& line, std::string_view expected) {
  try {
    parse(line);
    ADD_FAILURE() << "took " << line;
  } catch (const UsageError& error) {
    EXPECT_NE(std::string_view(error.what()).find(expected), std::string_view::npos) << error.what();
  }
}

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

TEST(Flags, FollowArgparse) {
  EXPECT_EQ(parse("--port=1 --port 2").port, 2);
  EXPECT_EQ(parse("--api-key=a=b").api_key, "a=b");
  EXPECT_EQ(parse("--context 7").engine.context_length, 7);
  EXPECT_EQ(parse("--chunked-prefill-size 8 --chunked-prefill-size -1").engine.step_tokens, std::nullopt);
  EXPECT_EQ(parse("--kt-numa-nodes 3 --kt-numa-nodes 0 1 --port 1").engine.numa_nodes, (std::vector{0, 1}));
  EXPECT_EQ(parse("--trust --trust-remote-code").idle_flags, Names{"--trust-remote-code"});
  EXPECT_TRUE(parse("-h").help);
  expect_refusal("--max 1", "ambiguous");
  expect_refusal("--frobnicate", "Unknown flag --frobnicate");
  expect_refusal("--port", "needs a value");
  expect_refusal("--model --port 1", "needs a value");
  expect_refusal("--port 1 2", "'2'");
  expect_refusal("--trust-remote-code=yes", "takes no value");
}

TEST(Flags, TakeSizeSuffixes) {
  EXPECT_EQ(parse("--context-length 25.6k").engine.context_length, 25'600);
  EXPECT_EQ(parse("--context-length 16Ki").engine.context_length, 16'384);
  EXPECT_EQ(parse("--max-total-tokens 1M").engine.max_total_tokens, 1'000'000);
  for (const char* size : {"16K", "k", "0", "1.5", "4Gi", "nan", "''"}) {
    expect_refusal(std::string("--context-length ") + size, "--context-length takes a count");
  }
}

TEST(Flags, RefuseBadValuesByName) {
  for (const std::string line :
       {"--port 65536", "--port 1x", "--kt-cpuinfer 0", "--kt-gpu-experts-ratio 1.5", "--mem-fraction-static nan",
        "--device tpu", "--cpu-isa sse", "--load-format pt", "--kv-cache-dtype int3", "--log-level loud",
        "--served-model-name a:b", "--api-key ''", "--model-path ''", "--chunked-prefill-size 0", "--cuda-graph-bs 1 x",
        "--kt-threadpool-count 2 --kt-numa-nodes 0"}) {
    expect_refusal(line, line.substr(0, line.find(' ')));
  }
}

TEST(Flags, RefuseLora) {
  for (const char* line : {"--enable-lora", "--lora-paths a=b c", "--kt-lora-path a", "--kt-expert-lora-path a"}) {
    expect_refusal(line, "LoRA");
  }
}

TEST(Flags, TheBenchmarkTakesALaunchLine) {
  const Settings settings = parse("--prompt-tokens 16 4Ki --decode-tokens 8 --repeats 2 --port 1", Command::kBench);
  EXPECT_EQ(std::tuple(settings.bench.prompt_tokens, settings.bench.decode_tokens, settings.bench.repeats),
            std::tuple(std::vector{16, 4096}, 8, 2));
  EXPECT_EQ(settings.idle_flags, Names{"--port"});
  expect_refusal("--repeats 2", "Unknown flag");
}

TEST(Flags, ThatAreMistypedGetASuggestion) {
  expect_refusal("--modle x", "Did you mean --model?");
  expect_refusal("--kt_num_gpu_experts 3", "Did you mean --kt-num-gpu-experts?");
  expect_refusal("-port 3", "Did you mean --port?");
  expect_refusal("--Context-Lenght=3", "Did you mean --context-length?");
  expect_refusal("--frobnicate", "--help lists the flags");
}

TEST(Flags, DescribeWholeParts) {
  EXPECT_EQ(parse("--gpu-memory 24 --gpu-capability 8.9", Command::kPlan).plan.machine.capability,
            (ComputeCapability{8, 9}));
  EXPECT_THROW(parse("--gpu-bandwidth 900", Command::kPlan), UsageError);
  EXPECT_THROW(parse("--sockets 2", Command::kPlan), UsageError);
  EXPECT_THROW(parse("--sockets 2 --cores 3", Command::kPlan), UsageError);
}

class ConfigFile : public testing::Test {
 protected:
  std::string flag_for(const std::string& content) {
    folder_.write("flags.yaml", content);
    return "--config " + (folder_.path() / "flags.yaml").string();
  }

 private:
  test::TempFolder folder_;
};

TEST_F(ConfigFile, GivesEveryKindOfFlag) {
  const Settings settings = parse(flag_for(R"(---
# a comment
model-path: org/model
host: "::0"
tp: 2
context_length: 16_384
api-key: "1_2"
kt-numa-nodes: [1, 0]
allowed_origins:
  - http://a
  - http://b
disable-radix-cache: true
disable-cuda-graph: False
trust-remote-code: yes
served-model-name:
lora-paths: []
model-loader-extra-config: {num_threads: 8}
)"));
  EXPECT_EQ(std::tuple(settings.model, settings.host, settings.api_key), std::tuple("org/model", "::0", "1_2"));
  EXPECT_EQ(std::tuple(settings.engine.ranks, settings.engine.context_length), std::tuple(2, 16384));
  EXPECT_EQ(settings.engine.numa_nodes, (std::vector{1, 0}));
  EXPECT_EQ(settings.origins, (std::vector<std::string>{"http://a", "http://b"}));
  EXPECT_FALSE(settings.engine.prefix_cache);
  EXPECT_TRUE(settings.engine.cuda_graphs);
  EXPECT_EQ(settings.served_name, std::nullopt);
  EXPECT_EQ(settings.idle_flags, (Names{"--trust-remote-code", "--model-loader-extra-config"}));
}

TEST_F(ConfigFile, YieldsToTheCommandLineWhereverThatNamesIt) {
  const std::string flag = flag_for("port: 1\nhost: a\n");
  for (const std::string& line : {"--port 2 " + flag, flag + " --port 2"})
    EXPECT_EQ(std::tuple(parse(line).port, parse(line).host), std::tuple(2, "a"));
}

TEST_F(ConfigFile, IsReadHoweverItWasSaved) {
  std::string utf16 = "\xff\xfe";
  for (const char c : std::string("port: 7\r\nhost: a\r\n")) utf16 += {c, '\0'};
  for (const std::string& content :
       {std::string("\xef\xbb\xbfport: 7\r\nhost: a\r\n"), std::string("port: 7\rhost: a\r"),
        std::string(R"({"port": 7, "host": "a"})"), std::string("--port: 7\n--host: a"), utf16}) {
    const Settings settings = parse(flag_for(content));
    EXPECT_EQ(std::tuple(settings.port, settings.host), std::tuple(7, "a")) << content;
  }
  EXPECT_EQ(parse(flag_for("# nothing\n")).port, 30000);
}

TEST_F(ConfigFile, IsRefusedByLine) {
  expect_refusal(flag_for("host: a\nprot: 1\n"), "flags.yaml, line 2: Unknown flag --prot. Did you mean --port?");
  expect_refusal(flag_for("\n\nport: many\n"), "line 3: --port takes a whole number");
  expect_refusal(flag_for("port: [1, 2]"), "one value");
  expect_refusal(flag_for("port: {a: 1}"), "nothing nested");
  expect_refusal(flag_for("tp: 1\ntensor_parallel_size: 2"), "twice");
  expect_refusal(flag_for("disable-radix-cache: maybe"), "true or false");
  expect_refusal(flag_for("api-key:"), "empty");
  expect_refusal(flag_for("enable-lora: true"), "LoRA");
  expect_refusal(flag_for("config: other.yaml"), "another");
  expect_refusal(flag_for("--port 1"), "like port: 30000");
  expect_refusal(flag_for("port: 1\n---\nport: 2\n"), "second document");
  expect_refusal(flag_for("host: [a\n"), "not YAML");
  expect_refusal(flag_for("host: " + std::string(20'000, '[')), "not YAML");
  expect_refusal(flag_for("") + " " + flag_for(""), "twice");
  EXPECT_THROW(parse(flag_for(std::string(70'000, '#'))), Error);
}

TEST(Flags, AreAllDocumented) {
  const std::string page = test::read_file(TANDEM_SOURCE_DIR "/docs/flags.md");
  std::istringstream help(flag_help(Command::kBench) + flag_help(Command::kPlan) + flag_help(Command::kVerify));
  for (std::string word; help >> word;) {
    if (!word.starts_with("--")) continue;
    EXPECT_NE(page.find('`' + word.substr(0, word.find_first_of(",);"))), std::string::npos) << word;
  }
}

}  // namespace
}  // namespace tandem
