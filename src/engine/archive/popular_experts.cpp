#include "engine/archive/popular_experts.h"

#include <fmt/core.h>

#include "kv_cache/prefix_names.h"

namespace tandem {

std::string popular_experts_name(const DeclaredModel& model) {
  std::string identity = model.identity();
  for (const RankModel& local : model.by_rank())
    identity += fmt::format("layers {}\n", local.parts->experts.layer_count());
  return PrefixNames(identity).stem() + "popular.experts";
}

std::vector<float> read_popular_experts(const PrefixFolder& folder, const DeclaredModel& model) {
  size_t layers = 0;
  for (const RankModel& local : model.by_rank()) layers += local.parts->experts.layer_count();
  std::vector<float> scores(layers * kMaxExperts);
  if (!folder.read(popular_experts_name(model), std::as_writable_bytes(std::span(scores)))) scores.clear();
  return scores;
}

std::vector<float> popular_experts(Instance& instance) {
  std::vector<float> scores;
  for (Rank& rank : instance.ranks()) {
    const Popularity& popularity = rank.dispatch().popularity();
    for (int expert = 0; expert < popularity.size(); ++expert) scores.push_back(popularity.of(expert));
  }
  return scores;
}

}  // namespace tandem
