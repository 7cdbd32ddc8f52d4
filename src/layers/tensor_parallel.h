#pragma once

// How tensor parallelism divides a layer's heads, or its MLP's width, among the ranks.

#include "base/shard.h"

namespace tandem {

// One rank's part. With more ranks than pieces, a rank is idle. It then declares rank 0's range, so that no matrix is
// empty, and its output is zero.
struct RankRange {
  Range range;
  bool idle = false;
};

// Cuts fall on multiples of `unit`, so that no quantisation block is divided.
RankRange range_for(Shard shard, int total, int unit);

// Query heads in groups that share weights: a KV head in GQA, or a low-rank output projection in DeepSeek-V4.
struct HeadGroups {
  int groups = 1;
  int heads_each = 1;
  int head_unit = 1;   // cuts fall on multiples of this many heads
  int group_unit = 1;  // and of this many groups
};

struct RankHeads {
  Range groups;
  Range heads;  // counted over all groups
  bool idle = false;
};

// A rank gets whole groups if there are enough. Otherwise several ranks replicate a group and divide its heads.
RankHeads range_for(Shard shard, const HeadGroups& layout);

// The smallest n for which n * width is a multiple of `unit`.
int fewest_to_fill(int width, int unit);

}  // namespace tandem
