#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tandem {

struct ChatOptions {
  std::string url;  // of the server, without a path
  std::string api_key;
  std::optional<std::string> system;
  std::optional<std::string> reasoning_effort;
  std::optional<double> temperature;
  std::optional<int> max_tokens;
};

struct ChatTurn {
  std::string role;
  std::string content;
  std::string reasoning;
};

struct ChatReply {
  ChatTurn turn{"assistant"};
  std::string finish_reason;  // empty if it was cancelled
  int tokens = 0;
};

// Takes each piece as it comes. One of the two is empty.
using ChatSink = std::function<void(std::string_view reasoning, std::string_view content)>;

// Streams the next turn from /v1/chat/completions. Throws Error if the server refuses or fails.
ChatReply stream_reply(const ChatOptions& options, const std::vector<ChatTurn>& history, const ChatSink& sink,
                       const std::atomic<bool>& cancel);

}  // namespace tandem
