#pragma once

#include "backend/cpu/context.h"

namespace tandem::cpu {

void causal_conv(const Context& context, const Step& step, const CausalConv& conv, Rows out);
void delta_rule(const Context& context, const Step& step, const DeltaRule& rule, Rows out);

}  // namespace tandem::cpu
