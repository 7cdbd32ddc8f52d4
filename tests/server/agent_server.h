#pragma once

#include "scripted_server.h"
#include "support/captured_log.h"
#include "support/temp_folder.h"

namespace tandem::test {

inline constexpr std::string_view kChatRoute = "/v1/chat/completions";
inline constexpr std::string_view kMessagesRoute = "/v1/messages";
inline constexpr std::string_view kResponsesRoute = "/v1/responses";

// A scripted server with DeepSeek-V4's chat format and room for tools.
class AgentServer : public ScriptedServer {
 protected:
  AgentServer() {
    const TempFolder folder;
    folder.write("config.json", R"({"model_type": "deepseek_v4"})");
    model.chat_format = load_chat_format(folder.path());
    model.markup = choose_markup(model.chat_format.get(), nullptr, "auto", "auto");
    engine.shown_info.context_length = 20'000;
  }

  // The smallest request of a protocol, with more fields.
  static std::string asking(std::string_view route, std::string_view fields = "{}", std::string_view text = "hi") {
    Json body =
        route == kResponsesRoute ? Json{{"input", text}} : Json{{"messages", {{{"role", "user"}, {"content", text}}}}};
    if (route == kMessagesRoute) body["max_tokens"] = 500;
    body.update(Json::parse(fields));
    return body.dump();
  }

  // What reaches the engine. The model says `answer`, and last_reply holds the result.
  Request exchange(std::string_view route, std::string_view body, std::string_view answer = "ok") {
    const Job job = submit(route, body);
    job.say(answer);
    job.end();
    last_reply = reply();
    return job.request;
  }
  std::string prompt_of(std::string_view route, std::string_view body, std::string_view answer = "ok") {
    return model.tokenizer->decode(exchange(route, body, answer).prompt, false);
  }

  Json last_reply;
};

inline bool has(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

// A call with one string argument, as V4 writes it.
inline std::string v4_call(std::string_view tool, std::string_view key, std::string_view value) {
  return fmt::format(
      "\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"{}\">\n<｜DSML｜parameter name=\"{}\" "
      "string=\"true\">{}</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
      tool, key, value);
}

}  // namespace tandem::test
