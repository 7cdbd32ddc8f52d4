#include "cli/clients.h"

#include <array>

#include "cli/flag_parser.h"
#include "cli/startup.h"
#include "tools/chat/terminal.h"
#include "tools/eval/gsm8k.h"

namespace tandem {
namespace {

constexpr int kMaxParallel = 4096;

using Value = const FlagValue&;

struct Connection {
  std::string host = "127.0.0.1";
  int port = 30000;
  std::string api_key;
  bool help = false;

  FlagGroup flags() {
    return {"Server",
            {
                {"--host HOST", "Default 127.0.0.1; it may start with http:// or https://",
                 [this](Value v) { host = v.name("a name or an address"); }},
                {"--port PORT", "Default 30000", [this](Value v) { port = v.integer(1, UINT16_MAX); }},
                {"--api-key KEY", "If the server demands one", [this](Value v) { api_key = v.text(); }},
                {"--help, -h", "Print this text", [this](Value) { help = true; }},
            }};
  }

  // SGLang's client takes the scheme as part of the host.
  [[nodiscard]] std::string url() const {
    if (host.starts_with("http://") || host.starts_with("https://")) return fmt::format("{}:{}", host, port);
    if (host.find("://") != std::string::npos)
      fail<UsageError>("--host {} must be a name or an address, with http://, https:// or nothing before it", host);
    const bool bare_ipv6 = host.find(':') != std::string::npos && !host.starts_with('[');
    return fmt::format("http://{}:{}", bare_ipv6 ? "[" + host + "]" : host, port);
  }
};

}  // namespace

void chat(std::span<const std::string> arguments) {
  ChatOptions options;
  Connection server;
  const FlagGroup own{"Chats with a running server",
                      {
                          {"--system TEXT", "The system prompt", [&](Value v) { options.system = v.text(); }},
                          {"--reasoning-effort EFFORT", "Such as high, or none for no reasoning (default: the model's)",
                           [&](Value v) { options.reasoning_effort = v.text(); }},
                          {"--temperature T", "0 is greedy (default: the model's)",
                           [&](Value v) { options.temperature = v.number(0, 100); }},
                          {"--max-tokens N", "Of each reply (default: what the context leaves)",
                           [&](Value v) { options.max_tokens = v.size(); }},
                      }};
  const std::array flags{own, server.flags()};
  parse_flags(flags, arguments);
  if (server.help) return fmt::print("Usage: tandem chat [flags]\n{}", describe_flags(flags));
  options.url = server.url();
  options.api_key = server.api_key;
  run_chat(options);
}

void eval(std::span<const std::string> arguments) {
  Gsm8kOptions options;
  Connection server;
  const FlagGroup own{
      "Scores any running server that has SGLang's /generate on grade-school maths",
      {
          {"--data, --data-path FILE", "GSM8K's test.jsonl", [&](Value v) { options.data = v.path(); }},
          {"--num-shots N", "Worked examples in each prompt (default 8)",
           [&](Value v) { options.shots = v.integer(0); }},
          {"--num-questions N", "How many to ask (default: all)", [&](Value v) { options.questions = v.integer(1); }},
          {"--parallel N", "Requests at once (default 64)",
           [&](Value v) { options.parallel = v.integer(1, kMaxParallel); }},
          {"--max-new-tokens N", "Of each answer (default 512)",
           [&](Value v) { options.max_new_tokens = v.integer(1); }},
          {"--json", "Print the score and every answer as JSON", [&](Value) { options.json = true; }},
      }};
  const std::array flags{own, server.flags()};
  const bool named = !arguments.empty() && arguments.front() == "gsm8k";
  if (named || (!arguments.empty() && arguments.front().starts_with('-')))
    parse_flags(flags, arguments.subspan(named ? 1 : 0));
  if (server.help) return fmt::print("Usage: tandem eval gsm8k --data FILE [flags]\n{}", describe_flags(flags));
  if (!named || options.data.empty()) fail<UsageError>("Give the task and its file: tandem eval gsm8k --data FILE");
  options.url = server.url();
  options.api_key = server.api_key;
  raise_open_file_limit();
  run_gsm8k(options);
}

}  // namespace tandem
