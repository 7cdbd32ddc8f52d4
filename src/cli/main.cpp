#include <cstdlib>
#include <span>
#include <string>
#include <vector>

#include "cli/eval.h"
#include "cli/flag_parser.h"
#include "cli/serve.h"
#include "cli/startup.h"

namespace tandem {
namespace {

constexpr int kUsageStatus = 2;
constexpr std::string_view kOverview = R"(Tandem serves mixture-of-experts models across CPU and GPU.

Usage:
  tandem serve [flags]    Serve a model over HTTP
  tandem bench [flags]    Time prefill and decode, beside what this machine allows
  tandem eval gsm8k ...   Score a running server on grade-school maths
  tandem --version

Add --help to a command for its flags.
)";

void run_command(Command command, std::string_view name, std::span<const std::string> flags) {
  const Settings settings = parse_settings(command, flags);
  log::set_level(settings.log_level);
  if (settings.help) {
    fmt::print("Usage: tandem {} [flags]\n{}", name, flag_help(command));
  } else if (command == Command::kServe) {
    serve(settings);
  } else {
    review_flags(settings);
    run_bench(engine_options(settings, find_model(settings)), settings.bench);
  }
}

void run(std::span<const std::string> arguments) {
  if (arguments.empty()) fail<UsageError>("Give a command: serve, bench or eval. tandem --help says more");
  const std::string& first = arguments.front();
  if (first == "--help" || first == "-h") {
    fmt::print("{}", kOverview);
  } else if (first == "--version") {
    fmt::print("tandem {}\n", TANDEM_VERSION);
  } else if (first == "serve" || first == "bench") {
    run_command(first == "serve" ? Command::kServe : Command::kBench, first, arguments.subspan(1));
  } else if (first == "eval") {
    eval(arguments.subspan(1));
  } else {
    fail<UsageError>("'{}' is not a command. Start with serve, bench or eval", first);
  }
}

}  // namespace
}  // namespace tandem

int main(int argc, char** argv) {
  try {
    tandem::run(std::vector<std::string>(argv + 1, argv + argc));
    return EXIT_SUCCESS;
  } catch (const tandem::UsageError& error) {
    tandem::log::write(tandem::log::Level::kError, error.what());
    return tandem::kUsageStatus;
  } catch (const std::exception& error) {
    tandem::log::write(tandem::log::Level::kError, error.what());
    return EXIT_FAILURE;
  }
}
