#include "hub/hub.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <future>
#include <mutex>

#include "mock_hub.h"
#include "support/data.h"
#include "support/expect_error.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;
using test::expect_error;
using test::MockReply;
using test::MockRequest;
using test::read_file;
using Strings = std::vector<std::string>;

constexpr const char* kConfig = R"({"hidden_size": 8})";
constexpr const char* kConfigBlobId = "ae17b36e4ae15109840cad63099233fe8d2e16c8";  // from git hash-object
constexpr const char* kRepoFolder = "hub/models--org--model/";

class HubTest : public testing::Test {
 protected:
  HubTest() {
    for (const char* name : {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE",
                             "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH"}) {
      unsetenv(name);
    }
    setenv("HF_HOME", home_.path().c_str(), 1);
    setenv("HF_ENDPOINT", hub_.front.url().c_str(), 1);
    setenv("no_proxy", "127.0.0.1", 1);
    for (int i = 0; weights_.size() < 100'000; ++i) weights_ += std::to_string(i);
    hub_.files = {{"config.json", kConfig}, {"tokenizer.json", "{}"}, {"model.safetensors", weights_}};
    hub_.hashes["config.json"] = kConfigBlobId;
  }

  static fs::path resolve(ModelFiles needed = ModelFiles::kAll) { return resolve_model("org/model", needed).path; }

  [[nodiscard]] fs::path repo() const { return home_.path() / kRepoFolder; }
  [[nodiscard]] fs::path snapshot() const { return repo() / "snapshots" / test::MockHub::kCommit; }
  [[nodiscard]] std::string partial_name() const { return "blobs/" + test::sha256(weights_) + ".incomplete"; }
  void expect_whole_weights() const { EXPECT_TRUE(read_file(resolve() / "model.safetensors") == weights_); }
  void write_in_repo(const std::string& name, std::string_view content) const {
    home_.write(kRepoFolder + name, content);
  }

  Strings ranges_asked() {
    Strings ranges;
    for (const MockRequest& request : hub_.storage.take_requests()) ranges.push_back(request.header("Range"));
    return ranges;
  }

  test::TempFolder home_;
  test::MockHub hub_;
  std::string weights_;
};

TEST_F(HubTest, DownloadsIntoTheSharedLayoutOnce) {
  EXPECT_EQ(resolve(), snapshot());
  EXPECT_EQ(read_file(repo() / "refs/main"), test::MockHub::kCommit);
  EXPECT_EQ(fs::read_symlink(snapshot() / "config.json"), fs::path("../../blobs") / kConfigBlobId);
  EXPECT_EQ(read_file(snapshot() / "config.json"), kConfig);
  EXPECT_EQ(read_file(snapshot() / "tokenizer.json"), "{}");
  EXPECT_TRUE(fs::exists(repo() / ".no_exist" / test::MockHub::kCommit / "chat_template.jinja"));
  hub_.front.take_requests();
  expect_whole_weights();
  EXPECT_TRUE(hub_.front.take_requests().empty());
}

TEST_F(HubTest, FetchesOnlyWhatIsNeeded) {
  EXPECT_TRUE(fs::exists(resolve(ModelFiles::kTokenizer) / "tokenizer.json"));
  EXPECT_TRUE(fs::exists(resolve(ModelFiles::kConfig) / "config.json"));
  EXPECT_TRUE(hub_.storage.take_requests().empty());
  hub_.front.take_requests();
  expect_whole_weights();
  for (const MockRequest& request : hub_.front.take_requests()) {
    EXPECT_NE(request.path().find(test::MockHub::kCommit), std::string::npos) << "revisions could mix";
  }
}

TEST_F(HubTest, FetchesTheShardsOfAnIndexAndReplacesALostOne) {
  hub_.files.erase("model.safetensors");
  hub_.files["model.safetensors.index.json"] = R"({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})";
  hub_.files["1.safetensors"] = "one";
  hub_.files["2.safetensors"] = "two";
  EXPECT_EQ(read_file(resolve() / "1.safetensors"), "one");
  EXPECT_EQ(ranges_asked().size(), 2);
  fs::remove(repo() / "blobs" / test::sha256("two"));
  EXPECT_EQ(read_file(resolve() / "2.safetensors"), "two");
  EXPECT_EQ(ranges_asked().size(), 1);
}

TEST_F(HubTest, ResumesEachTimeTheConnectionBreaks) {
  hub_.spoil_weights = [](MockReply& reply) { reply.hang_up_after = 21'000; };
  expect_whole_weights();
  EXPECT_EQ(ranges_asked(), (Strings{"", "bytes=21000-", "bytes=42000-", "bytes=63000-", "bytes=84000-"}));
}

TEST_F(HubTest, GivesUpOnAFailingServerAndResumesInTheNextRun) {
  hub_.spoil_weights = [](MockReply& reply) {
    if (reply.status == 206) reply = {503, "", "busy"};
    reply.hang_up_after = 500;
  };
  expect_error([] { resolve(); }, {"stopped at 500 of", "HTTP 503", "resume"});
  EXPECT_FALSE(fs::exists(snapshot() / "model.safetensors"));
  hub_.storage.take_requests();
  hub_.spoil_weights = [](MockReply&) {};
  expect_whole_weights();
  EXPECT_EQ(ranges_asked(), Strings{"bytes=500-"});
}

// One tensor of 100,000 bytes, after a header of 120.
std::string shard_with(const std::string& tensor) {
  const std::string header =
      fmt::format(R"({{"{}": {{"dtype": "BF16", "shape": [500, 100], "data_offsets": [0, 100000]}}}})", tensor);
  return std::string("x\0\0\0\0\0\0\0", 8) + fmt::format("{:120}", header) + std::string(100'000, 'w');
}

TEST_F(HubTest, FetchesHeadersWithoutWeights) {
  hub_.files = {{"config.json", kConfig},
                {"model.safetensors.index.json", R"({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})"},
                {"1.safetensors", shard_with("a")},
                {"2.safetensors", shard_with("b")}};
  const std::unique_ptr<Checkpoint> headers = open_headers("org/model");
  EXPECT_EQ(headers->unused(), (Strings{"a", "b"}));
  EXPECT_EQ(headers->find({"b"})->shape, (std::vector<int64_t>{500, 100}));
  Strings ranges = ranges_asked();
  std::ranges::sort(ranges);
  EXPECT_EQ(ranges, (Strings{"bytes=0-31", "bytes=0-31", "bytes=8-127", "bytes=8-127"}));
  EXPECT_FALSE(fs::exists(snapshot() / "1.safetensors"));
}

TEST_F(HubTest, TakesNoHeadersFromAServerThatIgnoresRanges) {
  hub_.files["model.safetensors"] = shard_with("a");
  hub_.honours_ranges = false;
  expect_error([] { open_headers("org/model"); }, {"org/model/model.safetensors", "only as a whole"});
}

TEST_F(HubTest, StartsAgainWhenTheServerIgnoresARange) {
  write_in_repo(partial_name(), weights_.substr(0, 500));
  hub_.honours_ranges = false;
  expect_whole_weights();
  EXPECT_EQ(ranges_asked(), Strings{"bytes=500-"});
}

TEST_F(HubTest, StartsAgainWhenThePartialFileIsDamaged) {
  write_in_repo(partial_name(), "rubbish");
  expect_whole_weights();
  EXPECT_EQ(ranges_asked(), (Strings{"bytes=7-", ""}));
}

TEST_F(HubTest, TwoProgramsShareOneDownload) {
  resolve(ModelFiles::kConfig);
  auto other = std::async(std::launch::async, [] { return resolve(); });
  expect_whole_weights();
  EXPECT_EQ(other.get(), snapshot());
  EXPECT_EQ(ranges_asked().size(), 1);
}

TEST_F(HubTest, KeepsNoFileWithTheWrongContent) {
  hub_.files["config.json"] = R"({"hidden_size": 9})";
  expect_error([] { resolve(); }, {"config.json", "wrong hash"});
  hub_.files["config.json"] = kConfig;
  hub_.spoil_weights = [](MockReply& reply) { reply.body[777] ^= 1; };
  expect_error([] { resolve(); }, {"model.safetensors", "wrong hash"});
  EXPECT_FALSE(fs::exists(repo() / partial_name()));
  hub_.spoil_weights = [](MockReply& reply) { reply.body += "more"; };
  expect_error([] { resolve(); }, {"more than the"});
  EXPECT_FALSE(fs::exists(snapshot() / "model.safetensors"));
}

TEST_F(HubTest, ChecksTheDiskBeforeDownloading) {
  hub_.claimed_weight_bytes = 1'000'000'000'000'000;
  expect_error([] { resolve(); }, {"needs 1000000.00 GB", "is free", "HF_HUB_CACHE"});
  EXPECT_TRUE(ranges_asked().empty());
}

TEST_F(HubTest, RefusesNamesThatLeaveTheCache) {
  hub_.files["model.safetensors.index.json"] = R"({"weight_map": {"a": "../../model.safetensors"}})";
  hub_.hashes["tokenizer.json"] = "../../elsewhere";
  expect_error([] { resolve(); }, {"no usable commit, hash and size", "tokenizer.json"});
  hub_.hashes.erase("tokenizer.json");
  expect_error([] { resolve(); }, {"beside the index"});
  for (const char* model : {"../none/such", "org/.hidden", "a/b/c", "org/model?x", "/no/such/folder", ""}) {
    expect_error([&] { resolve_model(model, ModelFiles::kAll); }, {"neither a path nor a repo id"});
  }
}

TEST_F(HubTest, SendsTheTokenToTheHubAlone) {
  home_.write("token", "from-file\n");
  resolve(ModelFiles::kConfig);
  EXPECT_EQ(hub_.front.take_requests().at(0).header("Authorization"), "Bearer from-file");
  setenv("HF_TOKEN", "from-variable", 1);
  expect_whole_weights();
  EXPECT_EQ(hub_.front.take_requests().at(0).header("Authorization"), "Bearer from-variable");
  EXPECT_EQ(hub_.storage.take_requests().at(0).header("Authorization"), "");
}

TEST_F(HubTest, ExplainsWhatTheHubLacks) {
  expect_error([] { resolve_model("org/typo", ModelFiles::kAll); }, {"org/typo", "HTTP 401", "HF_TOKEN"});
  EXPECT_FALSE(fs::exists(home_.path() / "hub"));
  hub_.files.erase("model.safetensors");
  expect_error([] { resolve(); }, {"neither model.safetensors nor"});
}

TEST_F(HubTest, ACachedConfigDoesForDummyWeightsOffline) {
  write_in_repo("refs/main", "abc\n");
  write_in_repo("snapshots/abc/config.json", kConfig);
  setenv("HF_HUB_OFFLINE", "1", 1);
  setenv("HF_HOME", "/no/such/home", 1);
  setenv("HF_HUB_CACHE", (home_.path() / "hub").c_str(), 1);
  EXPECT_EQ(resolve(ModelFiles::kConfig), repo() / "snapshots/abc");
  expect_error([] { resolve(); }, {"model.safetensors", "HF_HUB_OFFLINE"});
  expect_error([] { resolve(ModelFiles::kTokenizer); }, {"tokenizer.json"});
  EXPECT_TRUE(hub_.front.take_requests().empty());
}

TEST_F(HubTest, UsesTheCacheWhenTheHubCannotBeReached) {
  write_in_repo("refs/main", "abc");
  write_in_repo("snapshots/abc/config.json", kConfig);
  const test::MockServer broken([](const MockRequest&) { return MockReply{.status = 0}; });
  setenv("HF_ENDPOINT", broken.url().c_str(), 1);
  EXPECT_EQ(resolve(ModelFiles::kConfig), repo() / "snapshots/abc");
  expect_error([] { resolve(); }, {"cannot reach"});
}

TEST_F(HubTest, ResolvesFoldersWithoutTheNetwork) {
  const auto resolve_repo_folder = [&] { return resolve_model(repo(), ModelFiles::kAll); };
  write_in_repo("snapshots/old/config.json", kConfig);
  EXPECT_EQ(resolve_repo_folder().path, repo() / "snapshots/old");
  write_in_repo("snapshots/new/config.json", kConfig);
  expect_error(resolve_repo_folder, {"no refs/main"});
  write_in_repo("refs/main", "gone");
  expect_error(resolve_repo_folder, {"snapshots/gone is missing"});
  write_in_repo("refs/main", "new");
  EXPECT_EQ(resolve_repo_folder().path, repo() / "snapshots/new");
  EXPECT_EQ(resolve_repo_folder().name, "org/model");
  EXPECT_EQ(resolve_model(repo() / "snapshots/old", ModelFiles::kAll).path, repo() / "snapshots/old");
  expect_error([&] { resolve_model(repo() / "refs/main", ModelFiles::kAll); }, {"is a file"});
  EXPECT_TRUE(hub_.front.take_requests().empty());
}

constexpr const char* kOtherCommit = "fedcba9876543210fedcba9876543210fedcba98";

fs::path resolve_at(const std::string& revision, const std::string& model = "org/model") {
  return resolve_model(model, ModelFiles::kAll, {.revision = revision}).path;
}

TEST_F(HubTest, ARevisionHasItsOwnSnapshotAndRefAndWorksOffline) {
  hub_.commits["v1.0%2Bfp8"] = hub_.commits["refs%2Fpr%2F3"] = kOtherCommit;
  const fs::path other = repo() / "snapshots" / kOtherCommit;
  EXPECT_EQ(resolve_at(kOtherCommit), other);
  EXPECT_FALSE(fs::exists(repo() / "refs"));
  for (const char* revision : {"v1.0+fp8", "refs/pr/3"}) {
    EXPECT_EQ(resolve_at(revision), other);
    EXPECT_EQ(read_file(repo() / "refs" / revision), kOtherCommit);
  }
  EXPECT_EQ(ranges_asked().size(), 1);
  EXPECT_EQ(resolve(), snapshot());
  expect_error([] { resolve_at("v2"); }, {"no branch, tag or commit v2", "--revision"});
  expect_error([] { resolve_at(std::string(40, 'a')); }, {"no branch, tag or commit aaaa"});

  setenv("HF_HUB_OFFLINE", "1", 1);
  hub_.front.take_requests();
  for (const std::string& model : {std::string("org/model"), repo().string()}) {
    for (const char* revision : {"refs/pr/3", kOtherCommit}) EXPECT_EQ(resolve_at(revision, model), other);
    expect_error([&] { resolve_at("v2", model); }, {"v2"});
    expect_error([&] { resolve_at(std::string(40, 'a'), model); }, {"aaaa"});
  }
  EXPECT_TRUE(hub_.front.take_requests().empty());
}

TEST_F(HubTest, ARevisionCannotLeaveTheCache) {
  write_in_repo("snapshots/abc/config.json", kConfig);
  write_in_repo("outside", "abc");
  for (const char* revision : {"../outside", "a/../../outside", "/outside", "..", ".", "a//b", "a/", "a?b", "a b"}) {
    for (const std::string& model : {std::string("org/model"), repo().string()})
      expect_error([&] { resolve_at(revision, model); }, {"cannot name a branch"});
  }
  EXPECT_TRUE(hub_.front.take_requests().empty());
}

TEST_F(HubTest, HeadersComeFromTheRevisionAndGoToTheChosenCache) {
  hub_.commits = {{"v1", kOtherCommit}};
  hub_.files["model.safetensors"] = shard_with("a");
  const HubOptions options{"v1", home_.path() / "chosen"};
  EXPECT_EQ(open_headers("org/model", options)->unused(), Strings{"a"});
  EXPECT_EQ(resolve_model("org/model", ModelFiles::kAll, options).path,
            options.cache / "models--org--model/snapshots" / kOtherCommit);
  EXPECT_FALSE(fs::exists(home_.path() / "hub"));
}

TEST_F(HubTest, TheRevisionHoldsOnlyForTheModelsOwnRepository) {
  write_in_repo("snapshots/abc/config.json", kConfig);
  const HubOptions options{"v1", "/cache"};
  EXPECT_EQ(options_beside("org/model", "org/model", options).revision, "v1");
  EXPECT_EQ(options_beside("org/model", repo(), options).revision, "v1");
  EXPECT_EQ(options_beside("org/model", "org/experts", options).revision, "");
  EXPECT_EQ(options_beside("org/model", "org/experts", options).cache, "/cache");
}

// Answers 429 from the first request that `matches` until a second later, and counts the requests that it turns away.
class Throttle {
 public:
  Throttle(test::MockHub& hub, const std::string& header, const std::function<bool(const MockRequest&)>& matches) {
    hub.intercept = [=, this](const MockRequest& request) -> std::optional<MockReply> {
      const std::scoped_lock lock(mutex_);
      const auto now = std::chrono::steady_clock::now();
      if (!end_ && matches(request)) end_ = now + std::chrono::seconds(1);
      if (!end_ || now >= *end_) return std::nullopt;
      ++refused_;
      return MockReply{429, header + "\r\n", "slow down"};
    };
  }

  int refused() {
    const std::scoped_lock lock(mutex_);
    return refused_;
  }

 private:
  std::mutex mutex_;
  std::optional<std::chrono::steady_clock::time_point> end_;
  int refused_ = 0;
};

TEST_F(HubTest, WaitsOutARateLimitOnALookUp) {
  Throttle throttle(hub_, R"(RateLimit: "resolvers";r=0;t=1)", &MockRequest::is_lm_head);
  expect_whole_weights();
  EXPECT_EQ(throttle.refused(), 1);
}

TEST_F(HubTest, WaitsOutARateLimitOnAResumedDownload) {
  write_in_repo(partial_name(), weights_.substr(0, 500));
  Throttle throttle(hub_, "Retry-After: 1",
                    [](const MockRequest& request) { return request.path() == "/model.safetensors"; });
  expect_whole_weights();
  EXPECT_EQ(throttle.refused(), 1);
  EXPECT_EQ(ranges_asked(), (Strings{"bytes=500-", "bytes=500-"}));
}

TEST_F(HubTest, WaitsOutARateLimitOnAHeader) {
  hub_.files["model.safetensors"] = shard_with("a");
  Throttle throttle(hub_, "Retry-After: 1", [](const MockRequest& request) { return !request.is_lm_head(); });
  EXPECT_EQ(open_headers("org/model")->unused(), Strings{"a"});
  EXPECT_EQ(throttle.refused(), 1);
}

TEST_F(HubTest, DoesNotWaitForALimitThatLastsTooLong) {
  write_in_repo("refs/main", test::MockHub::kCommit);
  write_in_repo(fmt::format("snapshots/{}/config.json", test::MockHub::kCommit), kConfig);
  hub_.intercept = [](const MockRequest&) { return MockReply{429, "Retry-After: 200\r\n"}; };
  EXPECT_EQ(resolve(ModelFiles::kConfig), snapshot());
  hub_.front.take_requests();
  hub_.intercept = [](const MockRequest&) { return MockReply{429, "Retry-After: 3600\r\n"}; };
  expect_error([] { resolve(); }, {"HTTP 429", "3600 s", "HF_TOKEN"});
  EXPECT_EQ(hub_.front.take_requests().size(), 1);
}

TEST_F(HubTest, TheDefaultModelIsTheFirstThatDownloads) {
  expect_error([] { resolve_default_model(ModelFiles::kAll); }, {"--model"});
  for (const char* repo_id : {"HuggingFaceTB/SmolLM2-135M-Instruct", "allenai/OLMoE-1B-7B-0924-Instruct",
                              "ibm-granite/granite-3.1-1b-a400m-instruct"}) {
    hub_.repo_id = repo_id;
    EXPECT_EQ(resolve_default_model(ModelFiles::kAll).name, repo_id);
  }
}

}  // namespace
}  // namespace tandem
