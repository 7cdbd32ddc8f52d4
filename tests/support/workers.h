#pragma once

#include <algorithm>

#include "base/workers.h"

namespace tandem::test {

// As many as that, if the machine has them.
inline Workers few_workers(int most) {
  Machine machine = usable_machine();
  machine.quota = std::min(most, machine.quota.value_or(most));
  return choose_workers(machine, {}, {});
}

}  // namespace tandem::test
