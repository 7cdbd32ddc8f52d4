#include "base/workers.h"

#include <algorithm>
#include <tuple>

#include "base/error.h"
#include "base/log.h"
#include "base/shard.h"

namespace tandem {
namespace {

int count_threads(const std::vector<Processor>& processors, std::optional<int> quota, std::optional<int> asked) {
  const int most = std::min<int>(processors.size(), quota.value_or(INT32_MAX));
  const auto cores =
      std::ranges::count_if(processors, [](const auto& one) { return one.first_of_core && !one.is_aside; });
  if (!asked) return std::min<int>(most, std::max<ptrdiff_t>(cores, 1));
  if (*asked <= most) return *asked;
  log::warning("{} CPU threads were asked for, but only {} processors are usable{}; using {}", *asked, most,
               most == quota ? " under the container's CPU quota" : "", most);
  return most;
}

}  // namespace

Workers choose_workers(const Machine& machine, std::optional<int> threads, std::vector<int> nodes) {
  std::vector<Processor> spare = machine.processors;
  const std::vector<int> present = machine.nodes();
  if (nodes.empty()) nodes = present;
  Workers workers;
  for (const int node : nodes) {
    if (std::ranges::count(present, node) == 0) {
      fail("--kt-numa-nodes names node {}, where this process has no processor; see `numactl --hardware`", node);
    }
    workers.push_back({node});
  }
  std::erase_if(spare, [&](const Processor& processor) { return std::ranges::count(nodes, processor.node) == 0; });
  // Worker 0 also does all that is serial, so it gets the fastest kind of core. Kinds may also be mere grades of one
  // design, and spreading over the caches counts for more.
  std::ranges::stable_sort(spare, std::greater{}, &Processor::speed);
  const bool has_one_cache = std::ranges::count_if(spare, [](const auto& p) {
                               return p.first_of_core && !p.is_aside && p.cores_before == 0;
                             }) < 2;
  std::ranges::stable_sort(spare, {}, [&](const Processor& p) {
    return std::tuple(p.is_aside, !p.first_of_core, has_one_cache ? 0 : p.cores_before);
  });

  // The groups take turns. Second threads of cores are handed out only once no node has a free core left.
  int wanted = count_threads(spare, machine.quota, threads);
  for (size_t turn = 0; wanted > 0; ++turn) {
    WorkerGroup& group = workers[turn % workers.size()];
    const auto next = std::ranges::find(spare, group.node, &Processor::node);
    if (next == spare.end() || next->first_of_core != spare.front().first_of_core) continue;
    group.processors.push_back(next->id);
    spare.erase(next);
    --wanted;
  }
  std::erase_if(workers, [](const WorkerGroup& group) { return group.processors.empty(); });
  return workers;
}

std::vector<Workers> divide_workers(const Workers& workers, int ranks) {
  int total = 0;
  for (const WorkerGroup& group : workers) total += static_cast<int>(group.processors.size());
  std::vector<Workers> divided(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    Range own = total >= ranks ? Shard{rank, ranks}.of(total) : Range{rank * total / ranks, 1};
    for (const auto& [node, processors] : workers) {
      const int size = static_cast<int>(processors.size());
      const int first = std::max(own.first, 0);
      const int end = std::min(own.end(), size);
      if (first < end) divided[rank].push_back({node, {processors.begin() + first, processors.begin() + end}});
      own.first -= size;
    }
  }
  return divided;
}

std::string describe(const Workers& workers) {
  std::string text;
  for (const auto& [node, processors] : workers) {
    text += fmt::format("{}{} on node {}", text.empty() ? "" : ", ", processors.size(), node);
  }
  return text;
}

}  // namespace tandem
