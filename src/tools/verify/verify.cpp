#include "tools/verify/verify.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "tools/verify/planted_fault.h"
#include "tools/verify/reference_run.h"

namespace tandem {
namespace {

constexpr int kJsonVersion = 1;
constexpr double kMostOtherPicks = 0.5;

struct Fault {
  std::optional<int> layer;
  const char* block;
  std::string evidence;
};

const char* block_name(size_t block) { return block % 2 == 0 ? "attention" : "feed-forward"; }

double limit_of(size_t block, const Limits& limits) { return block % 2 == 0 ? limits.attention : limits.feed_forward; }

std::optional<Fault> first_fault(const TunedRun& tuned, const Differences& differences) {
  for (size_t index = 0; index < differences.blocks.size(); ++index) {
    const BlockDifference& block = differences.blocks[index];
    const int layer = static_cast<int>(index / 2);
    if (block.other_picks > kMostOtherPicks)
      return Fault{layer, "router", fmt::format("{:.0f}% of the tokens go to other experts", 100 * block.other_picks)};
    if (block.worst > limit_of(index, differences.limits)) {
      return Fault{layer, block_name(index),
                   fmt::format("the output for token {}, in {}, is off by {:.0f}%", block.worst_token,
                               block.worst_token < tuned.prompt_tokens ? "prefill" : "decoding", 100 * block.worst)};
    }
  }
  if (differences.logprob <= differences.limits.logprob) return std::nullopt;
  return Fault{{}, "head", fmt::format("a log-probability is off by {:.2f}", differences.logprob)};
}

void print_table(const TunedRun& tuned, const Differences& differences, const std::optional<Fault>& fault) {
  fmt::print("{} against the plain reference, for {} tokens of prefill and {} of decoding.\n", tuned.hardware,
             tuned.prompt_tokens, std::ssize(tuned.tokens) - tuned.prompt_tokens);
  fmt::print("Each figure is the worst token's. The limits for these formats are {:.0f}% and {:.0f}%.\n\n",
             100 * differences.limits.attention, 100 * differences.limits.feed_forward);
  fmt::print("Layer  Attention  Feed-forward  Tokens sent to other experts\n");
  for (size_t index = 0; index < differences.blocks.size(); index += 2) {
    const BlockDifference& feed_forward = differences.blocks[index + 1];
    fmt::print("{:>5}{:>10.2f}%{:>13.2f}%{}\n", index / 2, 100 * differences.blocks[index].worst,
               100 * feed_forward.worst,
               tuned.blocks[index + 1].picks.empty() ? "" : fmt::format("{:>6.0f}%", 100 * feed_forward.other_picks));
  }
  fmt::print(" Head  log-probabilities within {:.4f}\n\n", differences.logprob);
  if (!fault) return fmt::print("Every layer agrees with the reference.\n");
  fmt::print("The first difference is in {} {}: {}.\n", fault->layer ? fmt::format("layer {}'s", *fault->layer) : "the",
             fault->block, fault->evidence);
  fmt::print(
      "Do not serve like this. To narrow it down, run again with --portable-kernels, --disable-cuda-graph,\n"
      "--cpu-isa avx2, --tp 1 or --device cpu. Serve with the flag that passes, and please report this output.\n");
}

void print_json(const TunedRun& tuned, const Differences& differences, const std::optional<Fault>& fault) {
  using Json = nlohmann::ordered_json;
  Json blocks = Json::array();
  for (const BlockDifference& block : differences.blocks) {
    blocks.push_back({{"layer", blocks.size() / 2},
                      {"block", block_name(blocks.size())},
                      {"difference", block.worst},
                      {"limit", limit_of(blocks.size(), differences.limits)},
                      {"other_picks", block.other_picks}});
  }
  Json first;
  if (fault)
    first = {
        {"layer", fault->layer ? Json(*fault->layer) : Json()}, {"block", fault->block}, {"evidence", fault->evidence}};
  const Json json{{"version", kJsonVersion},    {"agrees", !fault}, {"first_difference", first},
                  {"hardware", tuned.hardware}, {"blocks", blocks}, {"logprob_difference", differences.logprob}};
  fmt::print("{}\n", json.dump(2, ' ', false, Json::error_handler_t::replace));
}

}  // namespace

bool run_verify(EngineOptions engine, const VerifyOptions& options, std::span<const int32_t> text) {
  engine.drafts.most_tokens = 0;
  std::vector<int32_t> prompt(options.prompt_tokens);
  for (size_t i = 0; i < prompt.size(); ++i) prompt[i] = text[i % text.size()];

  ModelSources sources = open_model(engine);
  bool planted = false;
  if (options.planted_fault) plant_fault(sources, *options.planted_fault, options.fault_bytes, planted);
  const TunedRun tuned = run_tuned(engine, std::move(sources), prompt, options.decode_tokens);
  if (options.planted_fault && !planted)
    fail("--plant-fault {} is the start of no tensor's name; give one as the files spell it", *options.planted_fault);

  log::info("Running the reference, which is slow");
  const Differences differences = compare_with_reference(engine, tuned);
  const std::optional<Fault> fault = first_fault(tuned, differences);
  (options.json ? print_json : print_table)(tuned, differences, fault);
  return !fault;
}

}  // namespace tandem
