#include "backend/cpu/cpu_backend.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "backend/cpu/attention.h"
#include "backend/cpu/ceilings.h"
#include "backend/cpu/gemm.h"
#include "backend/cpu/hyper_connections.h"
#include "backend/cpu/linear_attention.h"
#include "backend/cpu/moe.h"
#include "backend/cpu/sampling.h"
#include "formats/pack.h"

namespace tandem {
namespace {

// Leaves only the experts of the groups whose two best rank highest together.
void keep_best_groups(const Router& router, float* biased, int experts) {
  const int size = experts / router.groups;
  float group_scores[kMaxExperts];
  for (int group = 0; group < router.groups; ++group)
    group_scores[group] = sum_of_two_best(biased + group * size, size);
  for (int group = 0; group < router.groups; ++group) {
    if (!router.keeps_group(group_scores, group)) std::fill_n(biased + group * size, size, -INFINITY);
  }
}

void route_token(const Router& router, int token_id, const float* logits, int experts, Pick* picks) {
  float scores[kMaxExperts];
  float biased[kMaxExperts];
  const float peak = *std::max_element(logits, logits + experts);
  float total = 0;
  for (int expert = 0; expert < experts; ++expert) {
    scores[expert] = router.score_of(logits[expert], peak);
    biased[expert] = scores[expert] + (router.bias != nullptr ? router.bias[expert] : 0);
    total += scores[expert];
  }
  if (router.kept_groups < router.groups) keep_best_groups(router, biased, experts);
  float picked_total = 0;
  for (int i = 0; i < router.picks; ++i) {
    const int expert = router.picks_by_token != nullptr
                           ? router.picks_by_token[static_cast<size_t>(token_id) * router.picks + i]
                           : static_cast<int>(std::max_element(biased, biased + experts) - biased);
    biased[expert] = -INFINITY;
    picks[i] = {expert, scores[expert]};
    picked_total += scores[expert];
  }
  for (int i = 0; i < router.picks; ++i) picks[i].weight *= router.weight_factor(total, picked_total);
}

// Runs each operation on a pool's workers, and returns when it is done. It borrows the pool, and owns only scratch
// memory, which grows on first use. Beside a GPU it computes just the experts.
class CpuBackend final : public Backend {
 public:
  CpuBackend(ThreadPool& pool, const cpu::Kernels& kernels) : context_{pool, kernels}, experts_(context_) {}

  [[nodiscard]] std::string description() const override {
    return fmt::format("CPU ({}, {} threads)", context_.kernels.name, context_.pool.size());
  }
  HostLink* host_link() override { return nullptr; }
  H2dLink* h2d() override { return nullptr; }
  Ceilings measure_ceilings(Format format, Probe probe) override {
    return cpu::measure_ceilings(context_, format, probe);
  }

  [[nodiscard]] size_t free_bytes() const override { return available_ram(); }
  [[nodiscard]] size_t total_bytes() const override { return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE); }
  // Scratch memory grows on first use.
  void reserve(const StepLimits& /*limits*/) override {}
  Buffer allocate(size_t bytes) override { return allocate_host(bytes); }
  Buffer allocate_mapped(size_t bytes) override { return allocate_host(bytes); }
  void fill(std::byte* destination, size_t /*bytes*/, const std::function<void(std::byte*)>& write) override {
    write(destination);
  }
  void copy(void* destination, const void* source, size_t bytes) override { std::memcpy(destination, source, bytes); }

  void run(const std::function<void()>& issue) override { issue(); }
  void run_repeatable(int64_t /*key*/, const std::function<void()>& issue,
                      const std::function<void()>& meanwhile) override {
    issue();
    meanwhile();
  }
  void prepare_repeatable(int64_t /*key*/, const std::function<void()>& /*issue*/) override {}

  void embed(const Step& step, const Matrix& table, int first_token, float scale, Rows out) override {
    context_.for_each(out.count, out.width, [&](int index) {
      const int id = step.tokens[index].id - first_token;
      float* row = out.row(index);
      if (id < 0 || id >= table.rows) {
        std::fill_n(row, out.width, 0);
        return;
      }
      unpack_row(table, id, row);
      for (int i = 0; i < table.columns; ++i) row[i] *= scale;
      for (int i = table.columns; i < out.width; i += table.columns) std::copy_n(row, table.columns, row + i);
    });
  }

  void linear(const Matrix& matrix, const LinearInput& input, Rows out) override {
    cpu::linear(context_, encoded_, matrix, input, out);
  }

  void rms_norm(Rows x, const float* weight, float epsilon, Rows out) override {
    context_.for_each(x.count, x.width,
                      [&](int index) { context_.rms_norm(x.row(index), x.width, weight, epsilon, out.row(index)); });
  }

  void add_and_norm(Rows x, float scale, Rows residual, const float* weight, float epsilon, Rows out) override {
    context_.for_each(x.count, x.width, [&](int index) {
      context_.kernels.add_scaled(x.row(index), scale, x.width, residual.row(index));
      context_.rms_norm(residual.row(index), x.width, weight, epsilon, out.row(index));
    });
  }

  void mean_squares(Rows x, int whole_width, Rows means) override {
    context_.for_each(x.count, x.width, [&](int index) {
      *means.row(index) = context_.kernels.dot(x.row(index), x.row(index), x.width) / static_cast<float>(whole_width);
    });
  }

  void clear(Rows out) override {
    context_.for_each(out.count, out.width, [&](int index) { std::fill_n(out.row(index), out.width, 0); });
  }

  void sigmoid_gate(Rows gates, Rows x) override {
    context_.for_each(x.count, x.width, [&](int index) {
      const float gate = sigmoid(*gates.row(index));
      for (int i = 0; i < x.width; ++i) x.row(index)[i] *= gate;
    });
  }

  void gather(Rows x, const int32_t* indices, Rows out) override {
    for (int index = 0; index < out.count; ++index) std::copy_n(x.row(indices[index]), out.width, out.row(index));
  }

  void gather_and_add(Rows x, const int32_t* indices, Rows out) override {
    for (int index = 0; index < out.count; ++index)
      std::transform(out.row(index), out.row(index) + out.width, x.row(indices[index]), out.row(index), std::plus{});
  }

  void transform_heads(const Step& step, std::initializer_list<TransformedHeads> parts) override {
    for (const auto& [transform, x] : parts) cpu::transform_heads(context_, step, transform, x);
  }

  void compress(const Step& step, const Compression& compression, Rows out) override {
    context_.for_each(out.count, out.width, [&](int index) {
      const StepToken& token = step.tokens[index];
      if ((token.position + 1) % compression.ratio != 0) return;
      for (int i = 0; i < out.width; ++i) out.row(index)[i] = compression.pool(token, index, i);
    });
  }

  void remember(const Step& step, const RecentRows& rows) override {
    for (const SnapshotTarget& target : std::span(step.snapshots, rows.snapshot_offset < 0 ? 0 : step.snapshot_count)) {
      const StepToken& token = step.tokens[target.row];
      for (int back = 0; back < std::min(rows.capacity, token.position + 1); ++back) {
        std::memcpy(rows.in_snapshot(target, token.position - back), rows.row<std::byte>(token, target.row, back),
                    rows.row_bytes);
      }
    }
    for (int index = 0; index < step.count; ++index) {
      const StepToken& token = step.tokens[index];
      if (token.rows_after >= rows.ring_rows()) continue;
      std::memcpy(rows.in_ring(token, token.position), rows.row<std::byte>(token, index, 0), rows.row_bytes);
    }
  }

  void indexer_top_k(const Step& step, const IndexerTopK& selection) override {
    cpu::indexer_top_k(context_, step, selection);
  }

  void attend(const Step& step, const Attention& attention, Rows queries, Rows out) override {
    cpu::attend(context_, step, attention, queries, out);
    if (attention.output_rope.pairs > 0)
      cpu::transform_heads(context_, step, {.head_dim = attention.head_dim, .rope = attention.output_rope}, out);
  }

  void causal_conv(const Step& step, const CausalConv& conv, Rows out) override {
    cpu::causal_conv(context_, step, conv, out);
  }

  void delta_rule(const Step& step, const DeltaRule& rule, Rows out) override {
    cpu::delta_rule(context_, step, rule, out);
  }

  void mix_residuals(Rows block_output, const HyperConnection& connection, Rows residuals, Rows mixes,
                     Rows out) override {
    cpu::mix_residuals(context_, block_output, connection, residuals, mixes, out);
  }
  void add_and_norm_each(Rows block_output, Rows gates, Rows residuals, const float* weight, float epsilon,
                         Rows out) override {
    cpu::add_and_norm_each(context_, block_output, gates, residuals, weight, epsilon, out);
  }
  void gate_and_sum(Rows gates, Rows residuals, Rows out) override {
    cpu::gate_and_sum(context_, gates, residuals, out);
  }
  void recall(const Recall& recall, Rows residuals) override { cpu::recall(context_, recall, residuals); }

  void route(const Step& step, const Router& router, Rows logits, Pick* picks) override {
    context_.for_each(logits.count, logits.width * router.picks, [&](int index) {
      route_token(router, step.tokens[index].id, logits.row(index), logits.width, picks + index * router.picks);
    });
  }

  void add_experts_to(const ExpertTable& table, Rows x, const Pick* picks,
                      const std::function<Rows()>& get_out) override {
    experts_.add_experts(table, x, picks, get_out());
  }
  void warm_experts(const ExpertTable& table, std::span<const int> experts,
                    const std::function<bool()>& stop) override {
    experts_.warm(table, experts, stop);
  }
  uint64_t expert_bytes_used() override { return experts_.bytes_used(); }

  void sample(Rows logits, const SampleSpec* specs, Sample* samples) override {
    context_.pool.parallel_for(logits.count, [&](int index, int /*worker*/) {
      cpu::sample(context_.kernels, std::span(logits.row(index), logits.width), specs[index], samples[index]);
    });
  }

 private:
  cpu::Context context_;
  cpu::EncodedRows encoded_;
  cpu::ExpertRunner experts_;
};

}  // namespace

size_t cpu_scratch_bytes(const StepLimits& limits) {
  return sizeof(float) * limits.tokens * limits.widest_input + cpu_expert_scratch_bytes(limits);
}

size_t cpu_expert_scratch_bytes(const StepLimits& limits) { return cpu::ExpertRunner::scratch_bytes(limits); }

std::unique_ptr<Backend> make_cpu_backend(ThreadPool& pool, const cpu::Kernels& kernels) {
  return std::make_unique<CpuBackend>(pool, kernels);
}

}  // namespace tandem
