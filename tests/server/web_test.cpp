#include <filesystem>
#include <fstream>

#include "scripted_server.h"

namespace tandem::test {
namespace {

using Web = ScriptedServer;

bool has_header(const Response& response, std::string_view start) {
  return response.head.find(fmt::format("\r\n{}", start)) != std::string::npos;
}

TEST_F(Web, EveryFileIsServedAsItIsWithNoKeyAndNoModel) {
  const std::map<std::string, std::string> types{
      {".html", "text/html"}, {".css", "text/css"}, {".js", "text/javascript"}, {".svg", "image/svg+xml"}};
  server::Api loading("127.0.0.1", 0, {.key = "k"});
  HttpClient browser(loading.http().port());
  for (const std::filesystem::path& file :
       std::filesystem::directory_iterator(TANDEM_SOURCE_DIR "/src/server/web/page")) {
    SCOPED_TRACE(file);
    const Response response = browser.get(file.filename() == "index.html" ? "/" : "/web/" + file.filename().string());
    std::ifstream source(file);
    EXPECT_EQ(response.status, 200);
    EXPECT_EQ(response.body, std::string(std::istreambuf_iterator<char>(source), {}));
    EXPECT_TRUE(has_header(response, "Content-Type: " + types.at(file.extension())));
    EXPECT_TRUE(has_header(response, "Content-Security-Policy: default-src 'none'; script-src 'self';"));
    EXPECT_TRUE(has_header(response, "X-Content-Type-Options: nosniff"));
  }
  EXPECT_EQ(browser.get("/live").status, 401);
  EXPECT_EQ(browser.get("/live", "x-api-key: k\r\n").status, 503);
}

TEST_F(Web, ThePageTakesNoOtherPathOrMethod) {
  for (const char* path : {"/nothing", "/web/", "/web/nothing.js", "/web/index.html", "/web/../api.cpp", "/main.js"})
    EXPECT_EQ(client.get(path).status, 404) << path;
  EXPECT_EQ(client.get("/?from=bookmark").status, 200);
  client.post("/", "{}");
  EXPECT_EQ(client.read_response().status, 405);
}

TEST_F(Web, LiveReportsTheEngine) {
  model.created = 1234;
  engine.shown_stats = {.running = 1,
                        .waiting = 2,
                        .used_tokens = 3,
                        .idle_prefix_tokens = 40,
                        .ram_prefix_tokens = 5,
                        .drafts = {30, 20, 10}};
  engine.shown_activity = {.cpu = "Xeon",
                           .gpu = "H100",
                           .memory = {{.name = "experts", .ram = 600'000'000'000, .gpu = 7}},
                           .decode = {1, 2, 3.5, 4, 5, 6, 7, 8, 10, 9, 0.25},
                           .layers = {{.picks = {0, 4'294'967'295, 9}, .on_gpu = {true, false, false}}}};
  EXPECT_EQ(Json::parse(client.get("/live").body), R"({
    "version": 1, "model": "org/toy", "started": 1234, "cpu": "Xeon", "gpu": "H100", "ranks": 1,
    "running": 1, "waiting": 2, "pool_tokens": 200, "used_tokens": 3, "prefix_tokens": 45,
    "drafts": {"rounds": 30, "checked": 20, "accepted": 10},
    "memory": [{"name": "experts", "ram": 600000000000, "gpu": 7}],
    "decode": {"steps": 1, "tokens": 2, "seconds": 3.5, "cpu_expert_seconds": 4, "between_seconds": 5,
               "expert_bytes": 6, "missed_bytes": 7, "cpu_bytes": 8, "guesses": 10, "right_guesses": 9,
               "floor_seconds": 0.25},
    "prefill": {"steps": 0, "tokens": 0, "seconds": 0, "cpu_expert_seconds": 0, "between_seconds": 0,
                "expert_bytes": 0, "missed_bytes": 0, "cpu_bytes": 0, "guesses": 0, "right_guesses": 0},
    "layers": [{"picks": [0, 4294967295, 9], "on_gpu": "100"}]})"_json);
}

}  // namespace
}  // namespace tandem::test
