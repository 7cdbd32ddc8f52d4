#include <gtest/gtest.h>

#include "parse.h"
#include "support/temp_folder.h"

namespace tandem {
namespace {

using test::expect_refusal;
using test::Names;
using test::parse;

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

TEST_F(ConfigFile, KeepsTextAsItIsWritten) {
  for (const std::string text : {"1234_5678", "0x10", "007", "1e3", "1.10", "+1", "2026-01-01", "n"}) {
    const Settings settings = parse(flag_for(fmt::format("api-key: {0}\nmodel: {0}\nrevision: {0}", text)));
    EXPECT_EQ(std::tuple(settings.api_key, settings.model, settings.hub.revision), std::tuple(text, text, text));
  }
  EXPECT_EQ(parse(flag_for("served-model-name: yes")).served_name, "yes");
  EXPECT_EQ(parse(flag_for("api-key: 'false'")).api_key, "false");
  EXPECT_EQ(parse(flag_for("api-key: !!str off")).api_key, "off");
}

TEST_F(ConfigFile, RefusesAnythingButAValueForAFlagThatGuardsAccess) {
  for (const char* name : {"api-key", "host", "allowed-origins", "allowed-hosts"}) {
    for (const char* value :
         {"",        "~",      "null",  "''",   "' '", "[]",  "{}",  "[[]]",         "['']",        "[~]",
          "[false]", "{a: b}", "false", "True", "no",  "OFF", "yes", "!!bool false", "# a comment", "|\n  key\n"}) {
      SCOPED_TRACE(fmt::format("{}: {}", name, value));
      expect_refusal(flag_for(fmt::format("{}: {}", name, value)), fmt::format("line 1: --{}", name));
    }
  }
}

TEST_F(ConfigFile, RefusesSwitchesAndListsForOneValue) {
  for (const char* line : {"model: false", "served-model-name: true", "chat-template: FALSE"})
    expect_refusal(flag_for(line), "no switch");
  for (const char* line : {"api-key: [a]", "model: []", "port: [1]"}) expect_refusal(flag_for(line), "one value");
}

TEST_F(ConfigFile, TakesJsonAsAMappingOrAsText) {
  const Settings settings = parse(flag_for(R"(
json-model-override-args:
  rope_scaling: {rope_type: yarn, factor: 4.0, original_max_position_embeddings: 32_768}
  architectures: [A, "7", -1, .5, 1.0e-6, null, 007, y]
default-chat-template-kwargs: {thinking: false, verbose: yes, mode: "no"}
preferred-sampling-params: '{"top_k": 4}'
)"));
  EXPECT_EQ(settings.engine.config_overrides,
            R"({"rope_scaling":{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768},)"
            R"("architectures":["A","7",-1,0.5,1e-06,null,"007","y"]})");
  EXPECT_EQ(settings.template_kwargs, R"({"thinking":false,"verbose":true,"mode":"no"})");
  EXPECT_EQ(settings.preferred_sampling, R"({"top_k": 4})");
  expect_refusal(flag_for("preferred-sampling-params: 4"), "a JSON object");
  expect_refusal(flag_for("preferred-sampling-params: {a: 1, a: 2}"), "twice");
  expect_refusal(flag_for("preferred-sampling-params: &self {a: *self}"), "too deep");
  std::string doubling = "preferred-sampling-params:\n  k0: &k0 [x, x]\n";
  for (int i = 1; i < 30; ++i) doubling += fmt::format("  k{0}: &k{0} [*k{1}, *k{1}]\n", i, i - 1);
  expect_refusal(flag_for(doubling), "too large");
}

TEST_F(ConfigFile, TakesSglangsOwnFlags) {
  const Settings settings = parse(flag_for(R"(
dp_size: 1
nsa_prefill_backend: tilelang
cuda_graph_config: {decode: {max_bs: 8}}
enable_torch_compile: true
enable_multimodal: false
ssl_keyfile:
)"));
  EXPECT_EQ(settings.idle_flags,
            (Names{"--dp-size", "--nsa-prefill-backend", "--cuda-graph-config", "--enable-torch-compile"}));
  expect_refusal(flag_for("dp_size: 2"), "router");
  expect_refusal(flag_for("ssl_keyfile: key.pem"), "reverse proxy");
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

}  // namespace
}  // namespace tandem
