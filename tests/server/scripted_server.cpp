#include "scripted_server.h"

#include <thread>

#include "base/log.h"
#include "support/toy_text.h"

namespace tandem::test {
namespace {

constexpr std::chrono::seconds kPatience{20};

}  // namespace

bool Job::emit(int32_t token, Finish finish) const {
  return sink({.token = TokenScore{.token = token, .logprob = -0.5F}, .finish = finish});
}

bool Job::say(std::string_view text) const {
  return std::ranges::all_of(tokens_of(text), [&](int32_t token) { return emit(token); });
}

bool Job::gets_cancelled() const {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (!*cancelled && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return *cancelled;
}

CancelFlag ScriptedGenerator::submit(Request request, EventSink sink) {
  const std::scoped_lock lock(mutex_);
  jobs_.push_back({std::move(request), std::move(sink), std::make_shared<std::atomic<bool>>(false)});
  submitted_.notify_one();
  return jobs_.back().cancelled;
}

Job ScriptedGenerator::take() {
  std::unique_lock lock(mutex_);
  if (!submitted_.wait_for(lock, kPatience, [&] { return !jobs_.empty(); })) {
    throw std::runtime_error("no request reached the engine");
  }
  Job job = std::move(jobs_.front());
  jobs_.pop_front();
  return job;
}

bool ScriptedGenerator::is_idle() {
  const std::scoped_lock lock(mutex_);
  return jobs_.empty();
}

ScriptedServer::ScriptedServer()
    : model{.name = "org/toy", .model_path = "/models/toy", .generator = std::make_unique<ScriptedGenerator>()},
      engine(static_cast<ScriptedGenerator&>(*model.generator)) {
  log::set_level(log::Level::kError);
  load_toy_text(model);
  api.open(model);
}

Job ScriptedServer::submit(std::string_view path, std::string_view body) {
  client.post(path, body);
  return engine.take();
}

Json ScriptedServer::reply() {
  const Response response = client.read_response();
  EXPECT_EQ(response.status, 200) << response.body;
  return Json::parse(response.body);
}

std::vector<Json> ScriptedServer::events() {
  const Response response = client.read_response();
  EXPECT_NE(response.head.find("Content-Type: text/event-stream"), std::string::npos) << response.head;
  EXPECT_TRUE(response.body.ends_with("\n\ndata: [DONE]\n\n")) << response.body;
  return parse_events(response.body);
}

Json ScriptedServer::next_event() { return parse_events(client.read_chunk()).at(0); }

std::string ScriptedServer::refusal(std::string_view path, std::string_view body) {
  client.post(path, body);
  const Response response = client.read_response();
  EXPECT_EQ(response.status, 400) << body.substr(0, 200);
  EXPECT_TRUE(engine.is_idle()) << body.substr(0, 200);
  return Json::parse(response.body).at("error").at("message");
}

std::vector<int32_t> tokens_of(std::string_view text) {
  const std::vector<uint8_t> bytes(text.begin(), text.end());
  return {bytes.begin(), bytes.end()};
}

std::vector<Json> parse_events(std::string_view stream) {
  constexpr std::string_view kPrefix = "data: ";
  std::vector<Json> events;
  while (!stream.empty() && stream != "data: [DONE]\n\n") {
    if (stream.starts_with("event: ")) stream.remove_prefix(stream.find('\n') + 1);
    const size_t end = stream.find("\n\n");
    if (!stream.starts_with(kPrefix) || end == std::string_view::npos) throw std::runtime_error("not an event");
    events.push_back(Json::parse(stream.substr(kPrefix.size(), end - kPrefix.size())));
    stream.remove_prefix(end + 2);
  }
  return events;
}

}  // namespace tandem::test
