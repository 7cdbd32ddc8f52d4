#pragma once

#include "cli/flag_parser.h"
#include "cli/settings.h"

// The flags that each of these commands has beside those of `serve`.
namespace tandem {

FlagGroup bench_flags(BenchOptions& options);
FlagGroup plan_flags(PlanOptions& options);
FlagGroup verify_flags(VerifyOptions& options);

}  // namespace tandem
