#pragma once

#include "backend/cpu/context.h"
#include "backend/ops/hyper_connections.h"

namespace tandem::cpu {

void mix_residuals(const Context& context, Rows block_output, const HyperConnection& connection, Rows residuals,
                   Rows mixes, Rows out);
void add_and_norm_each(const Context& context, Rows block_output, Rows gates, Rows residuals, const float* weight,
                       float epsilon, Rows out);
void gate_and_sum(const Context& context, Rows gates, Rows residuals, Rows out);
void recall(const Context& context, const Recall& recall, Rows residuals);

}  // namespace tandem::cpu
