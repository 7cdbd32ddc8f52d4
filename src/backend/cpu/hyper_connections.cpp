#include "backend/cpu/hyper_connections.h"

namespace tandem::cpu {
namespace {

// A softmax over each row, then columns and rows normalised in turn. It does not converge, so the order matters.
void sinkhorn(float* matrix, int iterations, float epsilon) {
  const auto normalize = [&](int line_step, int element_step, float slack) {
    for (int line = 0; line < kResiduals; ++line) {
      float sum = slack;
      for (int i = 0; i < kResiduals; ++i) sum += matrix[line * line_step + i * element_step];
      for (int i = 0; i < kResiduals; ++i) matrix[line * line_step + i * element_step] /= sum;
    }
  };
  for (float* row = matrix; row < matrix + kResiduals * kResiduals; row += kResiduals) {
    const float peak = *std::max_element(row, row + kResiduals);
    for (int i = 0; i < kResiduals; ++i) row[i] = std::exp(row[i] - peak);
  }
  normalize(kResiduals, 1, 0);
  for (int i = 0; i < kResiduals * kResiduals; ++i) matrix[i] += epsilon;
  for (int iteration = 0; iteration < iterations; ++iteration) {
    if (iteration > 0) normalize(kResiduals, 1, epsilon);
    normalize(1, kResiduals, epsilon);
  }
}

// Replaces `mixes` with the connection's own.
void project_mixes(const Context& context, const HyperConnection& connection, Rows residuals, Rows mixes) {
  context.for_each(residuals.count * connection.outputs, residuals.width, [&](int task) {
    const int index = task / connection.outputs;
    const size_t output = task % connection.outputs;
    mixes.row(index)[output] =
        context.kernels.dot(connection.projection + output * residuals.width, residuals.row(index), residuals.width);
  });
  context.for_each(residuals.count, residuals.width, [&](int index) {
    float* mix = mixes.row(index);
    const float factor = context.inverse_rms(residuals.row(index), residuals.width, connection.norm_epsilon);
    for (int i = 0; i < connection.outputs; ++i) mix[i] = connection.mix(i, mix[i] * factor);
    if (connection.outputs == kHyperMixes)
      sinkhorn(mix + 2 * kResiduals, connection.sinkhorn_iterations, connection.mix_epsilon);
  });
}

// Calls body(index, first column) for each residual of each token.
template <class Body>
void for_each_residual(const Context& context, Rows residuals, const Body& body) {
  const int hidden = residuals.width / kResiduals;
  context.for_each(residuals.count * kResiduals, hidden,
                   [&](int task) { body(task / kResiduals, task % kResiduals * hidden); });
}

}  // namespace

void mix_residuals(const Context& context, Rows block_output, const HyperConnection& connection, Rows residuals,
                   Rows mixes, Rows out) {
  context.for_each(block_output.count, residuals.width, [&](int index) {
    for (int i = 0; i < block_output.width; ++i)
      expand_channel(residuals.row(index) + i, block_output.width, mixes.row(index), block_output.row(index)[i]);
  });
  if (out.data == nullptr) return;
  if (connection.collapse == Collapse::kOwnPre) project_mixes(context, connection, residuals, mixes);
  context.for_each(residuals.count, residuals.width, [&](int index) {
    float* row = out.row(index);
    std::fill_n(row, out.width, 0);
    for (int i = 0; i < kResiduals; ++i) {
      const float weight = connection.collapse == Collapse::kMean ? 1.0F / kResiduals : mixes.row(index)[i];
      context.kernels.add_scaled(residuals.row(index) + i * out.width, weight, out.width, row);
    }
    context.rms_norm(row, out.width, connection.norm_weight, connection.norm_epsilon, row);
  });
  if (connection.collapse != Collapse::kOwnPre) project_mixes(context, connection, residuals, mixes);
}

void add_and_norm_each(const Context& context, Rows block_output, Rows gates, Rows residuals, const float* weight,
                       float epsilon, Rows out) {
  const int hidden = residuals.width / kResiduals;
  for_each_residual(context, residuals, [&](int index, int first) {
    float* residual = residuals.row(index) + first;
    if (block_output.data != nullptr) {
      const float gate = 2 * sigmoid(gates.row(index)[first / hidden]);
      context.kernels.add_scaled(block_output.row(index), gate, hidden, residual);
    }
    context.rms_norm(residual, hidden, weight + first, epsilon, out.row(index) + first);
  });
}

void gate_and_sum(const Context& context, Rows gates, Rows residuals, Rows out) {
  constexpr int kRun = 256;
  const int runs = ceil_div(out.width, kRun);
  context.for_each(out.count * runs, 16 * kResiduals * kRun, [&](int task) {
    const int index = task / runs;
    for (int i = task % runs * kRun; i < std::min(task % runs * kRun + kRun, out.width); ++i)
      out.row(index)[i] = gated_sum(gates.row(index) + i, residuals.row(index) + i, out.width);
  });
}

void recall(const Context& context, const Recall& recall, Rows residuals) {
  const int hidden = recall.values.width;
  for_each_residual(context, residuals, [&](int index, int first) {
    float* residual = residuals.row(index) + first;
    float* key = recall.keys.row(index) + first;
    float products = 0;
    for (int i = 0; i < hidden; ++i) products += residual[i] * key[i] * recall.weight(first + i);
    const float gate =
        recall.gate(products, context.kernels.dot(key, key, hidden), context.kernels.dot(residual, residual, hidden));
    for (int i = 0; i < hidden; ++i) residual[i] += key[i] = gate * recall.values.row(index)[i];
  });
}

}  // namespace tandem::cpu
