#pragma once

#include "backend/cpu/context.h"
#include "backend/operations.h"

namespace tandem::cpu {

void transform_heads(const Context& context, const Step& step, const HeadTransform& transform, Rows x);
void select_entries(const Context& context, const Step& step, const Selection& selection);
void attend(const Context& context, const Step& step, const Attention& attention, Rows queries, Rows out);

}  // namespace tandem::cpu
