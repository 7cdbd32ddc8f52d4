#pragma once

#include <cstddef>
#include <nlohmann/json_fwd.hpp>

#include "chat/grammar/schema/values.h"

namespace tandem::schema {

// Limits the work on one request's schemas: in steps, which bound their memory, and in this thread's processor time.
class Budget {
 public:
  static constexpr size_t kStepsPerLook = 2048;  // at the clock

  Budget();

  // Throws BadRequest.
  void spend(size_t steps);

 private:
  size_t steps_ = 0;
  double deadline_;
};

// If `strict`, every value of the result is valid, and a keyword that cannot be enforced throws a BadRequest that names
// it. Otherwise such keywords are left out. The root's values are of the `types` given, and there is at least one.
Schema read_schema(const nlohmann::ordered_json& json, bool strict, unsigned types, Budget& budget);

}  // namespace tandem::schema
