// Usage: draft_scores [flags of serve] < JSON
// Takes the model over the input's `tokens`, in `steps` of those lengths, and prints its draft head's likeliest tokens
// as [token, logprob]. An MTP layer gives them for every row but the first step's, and then goes on alone for `depth`
// tokens. DSpark gives a block after each step but the first, as if it had drafted the tokens that follow.

#include <future>
#include <iostream>
#include <nlohmann/json.hpp>
#include <numeric>

#include "cli/startup.h"
#include "engine/startup/instance.h"

namespace tandem {
namespace {

using nlohmann::json;

json score(Instance& instance, const json& input) {
  instance.pin_caller();
  const std::vector<int32_t> tokens = input["tokens"];
  const int top_count = input["top_count"];
  std::vector<int32_t> pages(ceil_div<size_t>(tokens.size(), kPageTokens));
  std::iota(pages.begin(), pages.end(), 0);
  json rows = json::array();
  int position = 0;
  const DraftHead& head = *instance.model().draft_head();
  const auto run_head = [&](PassKind kind, int first_token, int count, const auto& source_of) {
    Batch batch{.segments = {{std::span(tokens).subspan(first_token, count), position, 0, pages}}, .kind = kind};
    for (int row = 0; row < count; ++row) {
      batch.source_rows.push_back(source_of(row));
      if (position > 0) batch.draws.push_back({row, {.top_count = top_count}});
    }
    for (const Sample& sample : instance.run(batch)) {
      json& row = rows.emplace_back();
      for (const TokenLogprob& top : std::span(sample.top, top_count)) row.push_back({top.token, top.logprob});
    }
  };
  const DraftHead::Traits traits = head.traits();
  for (const int count : input["steps"]) {
    instance.run({.segments = {Segment::of(tokens, position, count, 0, pages)}});
    const bool is_first = position == 0;
    if (traits.block == 0) {
      run_head(is_first ? PassKind::kMtpFromLatestPass : PassKind::kMtpFromParked, position + 1, count,
               [&](int row) { return is_first ? row : head.parked_row(0, position + row); });
    }
    position += count;
    if (traits.block == 0 || is_first) continue;
    std::vector<int32_t> block(traits.block, traits.noise_token);
    block.front() = tokens[position];
    instance.run({.segments = {{block, position, 0, pages}}, .kind = PassKind::kBlock});
    for (int depth = 0; depth < traits.block; ++depth)
      run_head(PassKind::kMarkov, position + depth, 1, [&](int /*row*/) { return depth; });
  }
  for (int depth = 0; traits.block == 0 && depth < input["depth"]; ++depth, ++position) {
    run_head(PassKind::kMtpFromLatestPass, position + 1, 1,
             [&](int /*row*/) { return depth == 0 ? input["steps"].back().get<int>() - 1 : 0; });
  }
  return rows;
}

}  // namespace
}  // namespace tandem

int main(int argc, char** argv) try {
  using namespace tandem;
  const Settings settings = parse_settings(Command::kServe, std::vector<std::string>(argv + 1, argv + argc));
  const EngineOptions options = engine_options(settings, find_model(settings));
  const json input = json::parse(std::cin);
  Instance instance(options, open_model(options));
  if (instance.model().draft_head() == nullptr) return 1;
  std::cout << std::async(std::launch::async, [&] { return score(instance, input); }).get();
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
