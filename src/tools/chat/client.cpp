#include "tools/chat/client.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "net/http_client.h"

namespace tandem {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxEventBytes = size_t{16} << 20;

std::string text_at(const Json& json, const char* pointer) {
  const Json::json_pointer at(pointer);
  return json.contains(at) && json[at].is_string() ? json[at].get<std::string>() : "";
}

std::string complaint_in(const Json& json) { return text_at(json, "/error/message") + text_at(json, "/message"); }

std::string request_body(const ChatOptions& options, const std::vector<ChatTurn>& history) {
  Json body{{"stream", true}, {"stream_options", {{"include_usage", true}}}};
  if (options.system) body["messages"].push_back({{"role", "system"}, {"content", *options.system}});
  for (const ChatTurn& turn : history) {
    body["messages"].push_back({{"role", turn.role}, {"content", turn.content}});
    if (!turn.reasoning.empty()) body["messages"].back()["reasoning_content"] = turn.reasoning;
  }
  if (options.reasoning_effort) body["reasoning_effort"] = *options.reasoning_effort;
  if (options.temperature) body["temperature"] = *options.temperature;
  if (options.max_tokens) body["max_tokens"] = *options.max_tokens;
  return body.dump(-1, ' ', false, Json::error_handler_t::replace);
}

void take_line(std::string_view line, const ChatSink& sink, ChatReply& reply) {
  constexpr std::string_view kData = "data:";
  if (!line.starts_with(kData) || line.find('{') == std::string_view::npos) return;
  const Json event = parse_json_object(line.substr(kData.size()), "the server's reply");
  if (const std::string complaint = complaint_in(event); !complaint.empty()) fail("the reply failed: {}", complaint);
  if (const std::string piece = text_at(event, "/choices/0/delta/reasoning_content"); !piece.empty()) {
    reply.turn.reasoning += piece;
    sink(piece, "");
  }
  if (const std::string piece = text_at(event, "/choices/0/delta/content"); !piece.empty()) {
    reply.turn.content += piece;
    sink("", piece);
  }
  reply.finish_reason += text_at(event, "/choices/0/finish_reason");
  if (const auto at = "/usage/completion_tokens"_json_pointer; event.contains(at) && event[at].is_number_integer())
    reply.tokens = event[at].get<int>();
}

}  // namespace

ChatReply stream_reply(const ChatOptions& options, const std::vector<ChatTurn>& history, const ChatSink& sink,
                       const std::atomic<bool>& cancel) {
  ChatReply reply;
  std::string pending;
  const auto take = [&](const HttpClientResponse& /*response*/, std::string_view piece) {
    pending += piece;
    size_t start = 0;
    for (size_t end = pending.find('\n'); end != std::string::npos; end = pending.find('\n', start)) {
      take_line(std::string_view(pending).substr(start, end - start), sink, reply);
      start = end + 1;
    }
    pending.erase(0, start);
    if (pending.size() > kMaxEventBytes) fail("{} does not answer like a chat server; check --port", options.url);
  };
  const HttpClientResponse response = send_request({.url = options.url + "/v1/chat/completions",
                                                    .bearer_token = options.api_key,
                                                    .sink = take,
                                                    .json_body = request_body(options, history),
                                                    .cancel = &cancel});
  if (cancel) return reply;
  if (response.status == 0)
    fail("cannot reach {} ({}); start `tandem serve`, or check --host and --port", options.url, response.failure);
  if (response.status == 401) fail("{} wants its key; pass that as --api-key", options.url);
  if (response.status != 200)
    fail("the server answered {}: {}", response.status, complaint_in(Json::parse(response.error_body, nullptr, false)));
  if (reply.finish_reason.empty()) fail("the reply broke off; look at the server's log");
  return reply;
}

}  // namespace tandem
