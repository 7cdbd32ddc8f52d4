// Usage: replay_routing [flags of serve] < JSON
// Runs the input's `tokens` with its `picks`, [layer][position][pick] of [expert, weight], in place of the routers'.
// The first `prompt_tokens` are prefilled and the rest decoded. Prints the log-probabilities after each position: the
// next token's, and then the `top_count` likeliest, as [token, logprob].

#include <future>
#include <iostream>
#include <nlohmann/json.hpp>
#include <numeric>

#include "base/log.h"
#include "cli/startup.h"
#include "engine/startup/instance.h"

namespace tandem {
namespace {

using nlohmann::json;

// A recorded decode step copies from the same addresses when it is replayed, so each step's picks are written there.
class Replayer final : public BlockTap {
 public:
  Replayer(Backend& device, json picks)
      : picks_(std::move(picks)),
        per_layer_(picks_[0].size() * picks_[0][0].size()),
        staged_{device.allocate_mapped(sizeof(Pick) * picks_.size() * per_layer_)} {}

  void stage(int first, int count) {
    for (size_t layer = 0; layer < picks_.size(); ++layer) {
      Pick* next = staged_.get() + layer * per_layer_;
      for (int position = first; position < first + count; ++position) {
        for (const json& pick : picks_[layer][position]) *next++ = {pick[0], pick[1]};
      }
    }
  }

  void on_picks(const Pass& pass, int layer, Pick* picks, int picks_per_token) override {
    pass.backend.copy(picks, staged_.get() + layer * per_layer_, sizeof(Pick) * pass.step.count * picks_per_token);
  }
  void on_output(const Pass& /*pass*/, Rows /*output*/) override {}

 private:
  json picks_;
  size_t per_layer_;
  Array<Pick> staged_;
};

json replay(Instance& instance, const json& input) {
  instance.pin_caller();
  Rank& rank = instance.ranks().front();
  Replayer replayer(rank.device(), input["picks"]);
  rank.runner().set_tap(replayer);

  const std::vector<int32_t> tokens = input["tokens"];
  const int top_count = input["top_count"];
  std::vector<int32_t> pages(ceil_div<size_t>(tokens.size(), kPageTokens));
  std::iota(pages.begin(), pages.end(), 0);
  const ExpertTraffic at_start = instance.expert_totals().traffic;
  json rows;
  for (int done = 0, count = input["prompt_tokens"]; done + 1 < std::ssize(tokens); done += std::exchange(count, 1)) {
    Batch batch{{Segment::of(tokens, done, count, 0, pages)}};
    for (int row = 0; row < count; ++row)
      batch.draws.push_back({row, {.given_token = tokens[done + row + 1], .top_count = top_count}});
    replayer.stage(done, count);
    for (const Sample& sample : instance.run(batch)) {
      json& row = rows.emplace_back();
      row.push_back({sample.chosen.token, sample.chosen.logprob});
      for (const TokenLogprob& top : std::span(sample.top, top_count)) row.push_back({top.token, top.logprob});
    }
  }
  ExpertTraffic traffic = instance.expert_totals().traffic;
  traffic.add(at_start, -1);
  return {{"rows", rows}, {"guesses", traffic.guesses}, {"right_guesses", traffic.right_guesses}};
}

}  // namespace
}  // namespace tandem

int main(int argc, char** argv) try {
  using namespace tandem;
  const Settings settings = parse_settings(Command::kServe, std::vector<std::string>(argv + 1, argv + argc));
  const EngineOptions options = engine_options(settings, find_model(settings));
  const json input = json::parse(std::cin);
  const auto guesses = [&](int layer, int /*experts*/, int /*picks*/) {
    return input["guesses"].is_null() ? ForcedTables{} : ForcedTables{.guesses = input["guesses"][layer]};
  };
  Instance instance(options, open_model(options), exit_on_fault, guesses);
  std::cout << std::async(std::launch::async, [&] { return replay(instance, input); }).get();
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
