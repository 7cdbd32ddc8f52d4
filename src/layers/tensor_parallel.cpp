#include "layers/tensor_parallel.h"

#include <numeric>

namespace tandem {

RankRange range_for(Shard shard, int total, int unit) {
  const Range own = shard.of(total, unit);
  return own.empty() ? RankRange{Shard{0, shard.count}.of(total, unit), true} : RankRange{own};
}

RankHeads range_for(Shard shard, const HeadGroups& layout) {
  const int unit = std::lcm(layout.group_unit, fewest_to_fill(layout.heads_each, layout.head_unit));
  if (shard.count <= layout.groups || (unit > 1 && layout.groups > 1)) {
    const auto [groups, idle] = range_for(shard, layout.groups, unit);
    return {groups, groups.times(layout.heads_each), idle};
  }
  int group = 0;
  while (Shard{group, layout.groups}.of(shard.count).end() <= shard.index) ++group;
  const Range replicas = Shard{group, layout.groups}.of(shard.count);
  const auto [heads, idle] =
      range_for({shard.index - replicas.first, replicas.count}, layout.heads_each, layout.head_unit);
  return {{group, 1}, {group * layout.heads_each + heads.first, heads.count}, idle};
}

int fewest_to_fill(int width, int unit) { return unit / std::gcd(width, unit); }

}  // namespace tandem
