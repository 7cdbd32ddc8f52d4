#include "cli/tools.h"

#include <random>

#include "checkpoint/model_files.h"
#include "cli/flag_parser.h"
#include "cli/startup.h"
#include "tokenizer/tokenizer.h"
#include "tools/doctor/doctor.h"

namespace tandem {
namespace {

constexpr std::string_view kSampleText =
    "The lighthouse keeper climbed the 112 steps at dusk, as she had every night since 1987. Below her, the tide was "
    "turning. She wrote in the log: \"Wind SW, force 6; two trawlers heading home.\"\n\ndef mean(xs):\n    return "
    "sum(xs) / len(xs)\n\nWhy does ice float? Because water expands by about 9% when it freezes.";

// Real text gives a real model its real outliers. Without a tokenizer, any ids serve.
std::vector<int32_t> sample_tokens(const Settings& settings, const ResolvedModel& model) {
  const ResolvedModel text = find_tokenizer(settings, model);
  if (has_tokenizer(text.path)) return Tokenizer::load(text.path).encode(kSampleText, true);
  std::vector<int32_t> ids(settings.verify.prompt_tokens);
  std::minstd_rand random;
  for (int32_t& id : ids) id = static_cast<int32_t>(random());
  return ids;
}

}  // namespace

bool bench(const Settings& settings) {
  review_flags(settings);
  run_bench(engine_options(settings, find_model(settings)), settings.bench);
  return true;
}

bool plan(const Settings& settings) {
  const std::string model =
      settings.model ? *settings.model : resolve_default_model(ModelFiles::kConfig, settings.hub).name;
  EngineOptions engine = settings.engine;
  engine.drafts = draft_options(settings, /*may_download=*/false);
  run_plan(
      engine,
      {model, settings.expert_weights, model_hub(settings), other_hub(settings, settings.expert_weights.value_or(""))},
      settings.plan);
  return true;
}

bool verify(const Settings& settings) {
  review_flags(settings);
  const ResolvedModel model = find_model(settings);
  return run_verify(engine_options(settings, model), settings.verify, sample_tokens(settings, model));
}

bool doctor(std::span<const std::string> arguments) {
  bool json = false;
  bool help = false;
  const FlagGroup flags{"Checks this machine, and says how to mend what it finds",
                        {
                            {"--json", "Print the findings as JSON", [&](const FlagValue&) { json = true; }},
                            {"--help, -h", "Print this text", [&](const FlagValue&) { help = true; }},
                        }};
  parse_flags({&flags, 1}, arguments);
  if (help) fmt::print("Usage: tandem doctor [flags]\n{}", describe_flags({&flags, 1}));
  return help || run_doctor(json);
}

}  // namespace tandem
