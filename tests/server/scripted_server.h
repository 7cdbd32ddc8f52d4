#pragma once

#include <gtest/gtest.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <nlohmann/json.hpp>

#include "http_client.h"
#include "server/api.h"

namespace tandem::test {

using Json = nlohmann::json;

// In the test tokenizer every byte is the token of that number, and these two special tokens follow.
inline constexpr int32_t kEos = 256;       // "<eos>"
inline constexpr int32_t kToolMark = 257;  // "<tool>"
inline constexpr int kContext = 200;

// A request that reached the engine. The test plays the engine's part.
struct Job {
  Request request;
  EventSink sink;
  CancelFlag cancelled;

  // Each has the log-probability -0.5. Returns whether the sink wants more.
  bool emit(int32_t token, Finish finish = Finish::kNotYet) const;
  bool say(std::string_view text) const;
  void end() const { emit(kEos, Finish::kStopToken); }

  [[nodiscard]] bool gets_cancelled() const;
};

class ScriptedGenerator final : public Generator {
 public:
  [[nodiscard]] const ModelInfo& info() const override { return shown_info; }
  CancelFlag submit(Request request, EventSink sink) override;
  [[nodiscard]] EngineStats stats() const override { return shown_stats; }
  Activity activity() override { return shown_activity; }
  void flush_cache() override { ++flushes; }

  // Waits for the next one.
  Job take();
  [[nodiscard]] bool is_idle();

  std::atomic<int> flushes = 0;
  // Set these only between requests.
  ModelInfo shown_info{"ToyForCausalLM", "toy", 260, kContext, {kEos}, kContext, 1};
  EngineStats shown_stats;
  Activity shown_activity;

 private:
  std::mutex mutex_;
  std::condition_variable submitted_;
  std::deque<Job> jobs_;
};

// The real routes on a real socket, over a scripted engine. Its chat template writes "[role]content" for each message,
// "[tools]" if there are any, and then "[bot]".
class ScriptedServer : public testing::Test {
 protected:
  ScriptedServer();

  [[nodiscard]] uint16_t port() { return api.http().port(); }

  // Sends a request and returns its first job.
  Job submit(std::string_view path, std::string_view body);
  // The reply, which must be 200: its JSON, or the events of a stream that must end with [DONE].
  Json reply();
  std::vector<Json> events();
  // The one event in the next chunk of a stream.
  Json next_event();
  // The message of a reply that must be 400, to a request that must not reach the engine.
  std::string refusal(std::string_view path, std::string_view body);

  server::ServedModel model;
  ScriptedGenerator& engine;
  server::Api api{"127.0.0.1", 0, {}};
  HttpClient client{port()};
};

std::vector<int32_t> tokens_of(std::string_view text);
std::vector<Json> parse_events(std::string_view stream);

}  // namespace tandem::test
