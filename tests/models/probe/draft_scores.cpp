// Usage: draft_scores [flags of serve] < JSON
// Takes the model and then its draft head over the input's `tokens`, in `steps` of those lengths. After that the head
// goes on alone for `depth` tokens. For every row but the first step's, prints the head's likeliest tokens as
// [token, logprob].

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
  const auto run_head = [&](int count, int first_source) {
    Batch batch{.segments = {{std::span(tokens).subspan(position + 1, count), position, 0, pages}}};
    for (int row = 0; row < count; ++row) {
      batch.source_rows.push_back(first_source + row);
      if (position > 0) batch.draws.push_back({row, {.top_count = top_count}});
    }
    for (const Sample& sample : instance.run(batch)) {
      json& row = rows.emplace_back();
      for (const TokenLogprob& top : std::span(sample.top, top_count)) row.push_back({top.token, top.logprob});
    }
    position += count;
  };
  for (const int count : input["steps"]) {
    instance.run({.segments = {Segment::of(tokens, position, count, 0, pages)}});
    run_head(count, 0);
  }
  for (int depth = 0; depth < input["depth"]; ++depth) run_head(1, depth == 0 ? input["steps"].back().get<int>() - 1 : 0);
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
