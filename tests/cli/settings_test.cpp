#include "cli/settings.h"

#include <gtest/gtest.h>

#include <sstream>

#include "parse.h"
#include "support/data.h"

namespace tandem {
namespace {

using test::expect_refusal;
using test::Names;
using test::parse;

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

TEST(Flags, OfLlamaCppAndVllmAreAnsweredAllAtOnce) {
  const std::string llama = test::refusal_of(
      "-m model.gguf --host 0.0.0.0 -c 65536 -ngl 99 --n-cpu-moe 30 -fa on --jinja -t 8 --temp 0.6 -hft hf_secret");
  for (const char* part :
       {"-m: use --model.", "-c: use --context-length", "-ngl, --n-cpu-moe: leave out", "-fa, --jinja: leave out",
        "-t: use --kt-cpuinfer", "--temp: use --preferred-sampling-params"})
    EXPECT_NE(llama.find(part), std::string::npos) << llama;
  EXPECT_EQ(llama.find("secret"), std::string::npos);
  EXPECT_EQ(llama.find("--host"), std::string::npos);

  expect_refusal("-hf org/repo:Q4_K_M", "use --model org/repo:Q4_K_M");
  expect_refusal("--ctx-size=8192", "--ctx-size: use --context-length");
  expect_refusal("--threads 8", "--threads: use --kt-cpuinfer");
  expect_refusal("--model m --max_model_len 8192", "--max-model-len: use --context-length");
  expect_refusal("--gpu-memory-utilization 0.9", "use --mem-fraction-static");
  expect_refusal("org/repo --port 8000", "put --model before it");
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

TEST(Flags, RefuseBlankValues) {
  for (const std::string flag :
       {"--host", "--api-key", "--allowed-origins", "--allowed-hosts", "--model-path", "--served-model-name",
        "--revision", "--download-dir", "--chat-template", "--kt-method", "--tool-call-parser", "--random-seed"}) {
    for (const char* blank : {"=", " ''", " ' '", " '\t\n'"}) expect_refusal(flag + blank, flag);
  }
}

TEST(Flags, RefuseAKeyThatNoHeaderCanCarryWithoutShowingIt) {
  for (const char* key : {"'sesame '", "' sesame'", "'sesame\r'", "'sesame\nsesame'"}) {
    const std::string refusal = test::refusal_of(std::string("--api-key ") + key);
    EXPECT_TRUE(refusal.starts_with("--api-key")) << key;
    EXPECT_EQ(refusal.find("sesame"), std::string::npos) << refusal;
  }
  EXPECT_EQ(parse("--api-key 'open sesame'").api_key, "open sesame");
}

TEST(Flags, TakeUnderscoresInNumbersAsPythonDoes) {
  EXPECT_EQ(parse("--context-length 16_384").engine.context_length, 16384);
  EXPECT_EQ(parse("--random-seed 18_446_744_073_709_551_615").engine.random_seed, UINT64_MAX);
  for (const char* number : {"_1", "1_", "1__0", "-1", "1.5", "18446744073709551616"})
    expect_refusal(std::string("--random-seed ") + number, "--random-seed takes");
}

TEST(Flags, TakeHostsWithoutAScheme) {
  EXPECT_EQ(parse("--allowed-hosts LLM.example.com box:8080 [fd00::1]:80 10.0.0.1 *").hosts,
            (Names{"llm.example.com", "box:8080", "[fd00::1]:80", "10.0.0.1", "*"}));
  for (const char* host : {"http://a", "a/", "a,b", "'a b'", "a:", "a:x", ":80", "*.example.com", "me@a"})
    expect_refusal(std::string("--allowed-hosts ok ") + host, "--allowed-hosts takes");
}

TEST(Flags, TakeOnlyObjectsAsJson) {
  const Settings settings = parse(R"(--default-chat-template-kwargs '{"thinking": true}'
    --preferred-sampling-params={"top_k":4} --json-model-override-args '{"b": 1, "a": [2]}')");
  EXPECT_EQ(std::tuple(settings.template_kwargs, settings.preferred_sampling, settings.engine.config_overrides),
            std::tuple(R"({"thinking": true})", R"({"top_k":4})", R"({"b": 1, "a": [2]})"));
  for (const std::string flag :
       {"--default-chat-template-kwargs", "--preferred-sampling-params", "--json-model-override-args"}) {
    for (const char* json : {"''", "[]", "null", "{a:1}", "{}{}", R"({"a":True})", R"({"a":1e999})"})
      expect_refusal(flag + " " + json, flag + " takes a JSON object");
    expect_refusal(flag + R"( {"a":)" + std::string(100'000, '['), "nested at most");
  }
}

TEST(Flags, NameARevisionOfTheModel) {
  const Settings settings = parse("--model org/model --revision refs/pr/3 --download-dir /models");
  EXPECT_EQ(std::tuple(settings.hub.revision, settings.hub.cache), std::tuple("refs/pr/3", "/models"));
  expect_refusal("--model org/model --revision ../main", "--revision takes");
  expect_refusal("--revision v1", "needs --model");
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
