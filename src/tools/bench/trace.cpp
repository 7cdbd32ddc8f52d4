#include "tools/bench/trace.h"

#include <algorithm>
#include <climits>
#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>
#include <random>
#include <span>

#include "base/error.h"

namespace tandem {
namespace {

constexpr uintmax_t kMaxTraceBytes = 100'000'000;
constexpr int kLayerShift = 101;

}  // namespace

RoutingTrace::RoutingTrace(const std::filesystem::path& file) : file_(file) {
  if (!is_regular_file(file) || file_size(file) > kMaxTraceBytes) {
    fail("--routing {} is not a file of at most 100 MB; give a trace, or uniform", file_);
  }
  std::ifstream lines(file);
  int number = 0;
  for (std::string line; std::getline(lines, line);) {
    ++number;
    if (line.find_first_not_of(" \t\r") == std::string::npos) continue;
    try {
      picks_.push_back(nlohmann::json::parse(line).at("layers").get<std::vector<std::vector<int32_t>>>());
    } catch (const nlohmann::json::exception&) {
      picks_.emplace_back();
    }
    if (picks_.back().empty() || picks_.back().size() != picks_.front().size()) {
      fail(R"({}: line {} is not like {{"layers": [[3, 7], [1, 2]]}}, with as many layers as the first; mend it)",
           file_, number);
    }
  }
  if (picks_.size() < 2) fail("{} has fewer than two tokens; give a longer trace", file_);
}

std::vector<int32_t> RoutingTrace::table(int layer, int experts, int picks) const {
  const int layers = static_cast<int>(picks_.front().size());
  std::mt19937 random(layer);
  std::vector<int32_t> table;
  for (const auto& token : picks_) {
    const std::vector<int32_t>& recorded = token[layer % layers];
    if (std::ssize(recorded) < picks || std::ranges::min(recorded) < 0 || std::ranges::max(recorded) >= experts) {
      fail("{} does not pick {} of {} experts everywhere, as this model does; give another trace", file_, picks,
           experts);
    }
    std::ranges::sample(recorded, std::back_inserter(table), picks, random);
  }
  for (int32_t& expert : table) expert = (expert + layer / layers * kLayerShift) % experts;
  std::vector<int32_t> all(experts);
  std::iota(all.begin(), all.end(), 0);
  for (int id = 0; id < kPromptIds; ++id) std::ranges::sample(all, std::back_inserter(table), picks, random);
  return table;
}

std::vector<int32_t> guesses_for(const std::vector<int32_t>& table, int layer, int experts, int picks,
                                 double right_share) {
  std::mt19937 random(~layer);
  std::vector<int32_t> guesses = table;
  for (size_t first = 0; first < table.size(); first += picks) {
    const std::span own = std::span(guesses).subspan(first, picks);
    std::vector<int32_t> taken(own.begin(), own.end());
    for (int32_t& guess : own) {
      if (std::bernoulli_distribution(right_share)(random) || std::ssize(taken) >= experts) continue;
      while (std::ranges::count(taken, guess) > 0) guess = std::uniform_int_distribution(0, experts - 1)(random);
      taken.push_back(guess);
    }
    std::ranges::shuffle(own, random);
  }
  return guesses;
}

}  // namespace tandem
