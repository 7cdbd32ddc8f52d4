#pragma once

#include "backend/cpu/context.h"
#include "backend/ops/attention.h"

namespace tandem::cpu {

void transform_heads(const Context& context, const Step& step, const HeadTransform& transform, Rows x);
void indexer_top_k(const Context& context, const Step& step, const IndexerTopK& selection);
void attend(const Context& context, const Step& step, const Attention& attention, Rows queries, Rows out);

}  // namespace tandem::cpu
