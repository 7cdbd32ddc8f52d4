#pragma once

// Which part of a layer a rank computes.

#include "base/shard.h"

namespace tandem {

// With more ranks than pieces, a rank may be idle: it declares the first rank's range, and puts out zeros.
struct Share {
  Range range;
  bool idle = false;
};

Share share_of(Shard shard, int total, int unit);

// Heads in groups that have something in common, such as their keys and values.
struct HeadGroups {
  int groups = 1;
  int heads_each = 1;
  int head_unit = 1;   // cuts fall on multiples of this many heads
  int group_unit = 1;  // and of this many groups
};

struct HeadShare {
  Range groups;
  Range heads;  // counted over all groups
  bool idle = false;
};

// Whole groups, while there are enough. Otherwise several ranks replicate a group and divide its heads.
HeadShare share_of(Shard shard, const HeadGroups& layout);

// The fewest things of this width that fill whole units of columns.
int fewest_to_fill(int width, int unit);

}  // namespace tandem
