#include <array>
#include <cstdlib>
#include <span>
#include <string>
#include <vector>

#include "cli/clients.h"
#include "cli/flag_parser.h"
#include "cli/serve.h"
#include "cli/suggestion.h"
#include "cli/tools.h"

namespace tandem {
namespace {

using Arguments = std::span<const std::string>;

constexpr int kUsageStatus = 2;
constexpr std::string_view kOverview = R"(Tandem serves mixture-of-experts models across CPU and GPU.

Usage:
  tandem serve --model MODEL     Serve a model over HTTP, with a web page at /
  tandem plan --model MODEL      Say whether it fits and how fast it will be, before downloading it
  tandem doctor                  Check this machine, and say how to mend what is wrong
  tandem verify --model MODEL    Check the fast kernels against plain ones, on these weights and this hardware
  tandem bench --model MODEL     Time prefill and decode, beside what this machine allows
  tandem chat                    Chat with a running server
  tandem eval gsm8k ...          Score a running server on grade-school maths
  tandem --version

Add --help to a command for its flags.
)";
constexpr std::array<std::string_view, 7> kCommands{"serve", "plan", "doctor", "verify", "bench", "chat", "eval"};

bool run_on_model(Command command, bool (*action)(const Settings&), Arguments arguments) {
  const Settings settings = parse_settings(command, arguments.subspan(1));
  log::set_level(settings.log_level);
  if (settings.help) fmt::print("Usage: tandem {} [flags]\n{}", arguments.front(), flag_help(command));
  return settings.help || action(settings);
}

bool serve_until_stopped(const Settings& settings) {
  serve(settings);
  return true;
}

// Returns whether all was well.
bool run(Arguments arguments) {
  if (arguments.empty()) fail<UsageError>("Give a command, such as serve or plan. tandem --help lists them");
  const std::string& first = arguments.front();
  if (first == "serve") return run_on_model(Command::kServe, serve_until_stopped, arguments);
  if (first == "plan") return run_on_model(Command::kPlan, plan, arguments);
  if (first == "verify") return run_on_model(Command::kVerify, verify, arguments);
  if (first == "bench") return run_on_model(Command::kBench, bench, arguments);
  if (first == "doctor") return doctor(arguments.subspan(1));
  if (first == "chat") {
    chat(arguments.subspan(1));
  } else if (first == "eval") {
    eval(arguments.subspan(1));
  } else if (first == "--help" || first == "-h") {
    fmt::print("{}", kOverview);
  } else if (first == "--version") {
    fmt::print("tandem {}\n", TANDEM_VERSION);
  } else {
    const auto meant = nearest_word(first, kCommands);
    fail<UsageError>(
        "'{:.100}' is not a command. {}", first,
        meant ? fmt::format("Did you mean {}?", *meant) : "Start with serve, or another that --help lists");
  }
  return true;
}

}  // namespace
}  // namespace tandem

int main(int argc, char** argv) {
  try {
    return tandem::run(std::vector<std::string>(argv + 1, argv + argc)) ? EXIT_SUCCESS : EXIT_FAILURE;
  } catch (const tandem::UsageError& error) {
    tandem::log::write(tandem::log::Level::kError, error.what());
    return tandem::kUsageStatus;
  } catch (const std::exception& error) {
    tandem::log::write(tandem::log::Level::kError, error.what());
    return EXIT_FAILURE;
  }
}
