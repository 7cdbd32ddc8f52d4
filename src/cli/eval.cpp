#include "cli/eval.h"

#include "cli/flag_parser.h"
#include "cli/startup.h"
#include "eval/gsm8k.h"

namespace tandem {
namespace {

constexpr int kMaxParallel = 4096;

// SGLang's client takes the scheme as part of the host.
std::string url_of(const std::string& host, int port) {
  if (host.find("://") != std::string::npos) return fmt::format("{}:{}", host, port);
  const bool bare_ipv6 = host.find(':') != std::string::npos && !host.starts_with('[');
  return fmt::format("http://{}:{}", bare_ipv6 ? "[" + host + "]" : host, port);
}

}  // namespace

void eval(std::span<const std::string> arguments) {
  using Value = const FlagValue&;
  Gsm8kOptions options;
  std::string host = "127.0.0.1";
  int port = 30000;
  bool help = false;
  const FlagGroup flags{
      "Scores a running server on grade-school maths",
      {
          {"--help, -h", "Print this text", [&](Value) { help = true; }},
          {"--data, --data-path FILE", "GSM8K's test.jsonl", [&](Value v) { options.data = v.path(); }},
          {"--host HOST", "Of any server that has SGLang's /generate (default 127.0.0.1)",
           [&](Value v) { host = v.text(); }},
          {"--port PORT", "Default 30000", [&](Value v) { port = v.integer(1, UINT16_MAX); }},
          {"--api-key KEY", "If the server demands one", [&](Value v) { options.api_key = v.text(); }},
          {"--num-shots N", "Worked examples in each prompt (default 8)",
           [&](Value v) { options.shots = v.integer(0); }},
          {"--num-questions N", "How many to ask (default: all)", [&](Value v) { options.questions = v.integer(1); }},
          {"--parallel N", "Requests at once (default 64)",
           [&](Value v) { options.parallel = v.integer(1, kMaxParallel); }},
          {"--max-new-tokens N", "Of each answer (default 512)",
           [&](Value v) { options.max_new_tokens = v.integer(1); }},
          {"--json", "Print the score and every answer as JSON", [&](Value) { options.json = true; }},
      }};
  const bool named = !arguments.empty() && arguments.front() == "gsm8k";
  if (named || (!arguments.empty() && arguments.front().starts_with('-')))
    parse_flags({&flags, 1}, arguments.subspan(named ? 1 : 0));
  if (help) return fmt::print("Usage: tandem eval gsm8k --data FILE [flags]\n{}", describe_flags({&flags, 1}));
  if (!named || options.data.empty()) fail<UsageError>("Give the task and its file: tandem eval gsm8k --data FILE");
  if (host.find("://") != std::string::npos && !host.starts_with("http://") && !host.starts_with("https://")) {
    fail<UsageError>("--host {} must be a name or an address, with http://, https:// or nothing before it", host);
  }
  options.url = url_of(host, port);
  raise_open_file_limit();
  run_gsm8k(options);
}

}  // namespace tandem
