#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "backend/h2d.h"
#include "backend/ops/attention.h"
#include "backend/ops/hyper_connections.h"
#include "backend/ops/limits.h"
#include "backend/ops/linear.h"
#include "backend/ops/linear_attention.h"
#include "backend/ops/moe.h"
#include "backend/ops/sampling.h"
#include "base/memory.h"

namespace tandem {

// Lets the CPU compute its experts in the middle of a GPU step. One exchange is open at a time.
class HostLink {
 public:
  // Gets host copies of what was sent, and writes all of `out`. Outside a repeatable run it may issue operations.
  using Work = std::function<void(Rows x, const Pick* picks, Rows out)>;

  // Gets a host copy of the guesses, and should return soon after `picks_are_there` holds. Any thread may call that.
  using Anticipation = std::function<void(std::span<const int> guesses, const std::function<bool()>& picks_are_there)>;

  virtual ~HostLink() = default;
  // For the next receive() that is issued with an Anticipation. At most kMaxGuesses.
  virtual void send_guesses(const Pick* guesses, int count) = 0;
  // `x`, and then receive()'s `out`, may have no columns.
  virtual void send(Rows x, const Pick* picks, int picks_per_token) = 0;
  // Adds the result of `work` to `out`. What was queued since send() runs on the GPU meanwhile.
  virtual void receive(Work work, Rows out, Anticipation anticipate) = 0;

  // Holds up the GPU's later operations until `wait` has returned on the host.
  void await_host(std::function<void()> wait) {
    send({}, nullptr, 0);
    receive([wait = std::move(wait)](Rows /*x*/, const Pick* /*picks*/, Rows /*out*/) { wait(); }, {}, nullptr);
  }
};

// A device's measured peak rates, in bytes or operations a second.
struct Ceilings {
  double memory_read = 0;
  double matrix_flops = 0;
  double upload = 0;  // from pinned host memory; 0 on the CPU
};

enum class Probe : uint8_t { kQuick, kThorough };

// The operations that models are written against, on one GPU or on the CPU. They run in order, but may still be running
// when the call returns. Pointers are into memory from allocate() unless stated, and callers own that memory. Mapped
// memory is host memory from allocate_mapped().
class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual std::string description() const = 0;
  // Both are null if this back end is the host. Only after reserve().
  virtual HostLink* host_link() = 0;
  virtual H2dLink* h2d() = 0;
  virtual Ceilings measure_ceilings(Format format, Probe probe) = 0;

  // ---- Memory

  [[nodiscard]] virtual size_t free_bytes() const = 0;
  [[nodiscard]] virtual size_t total_bytes() const = 0;
  // Once, before any operation but copy().
  virtual void reserve(const StepLimits& limits) = 0;
  // Zeroed.
  virtual Buffer allocate(size_t bytes) = 0;
  // Host memory that operations can read and write as well, at the same address. For a GPU it is pinned.
  virtual Buffer allocate_mapped(size_t bytes) = 0;
  // The same, but null if the system will not pin that much.
  virtual Buffer try_allocate_mapped(size_t bytes) { return allocate_mapped(bytes); }
  // Has `write` produce the bytes at `destination`, and returns when they are there. Safe from many threads at once.
  virtual void fill(std::byte* destination, size_t bytes, const std::function<void(std::byte*)>& write) = 0;
  // Frees the pinned buffers that fill() keeps between calls.
  virtual void release_fill_buffers() {}
  // An operation. Either side may be mapped memory.
  virtual void copy(void* destination, const void* source, size_t bytes) = 0;
  // The same for a few words of mapped memory that a step needs. They do not queue behind uploads of experts.
  virtual void copy_words(std::span<const Copy> copies) {
    for (const Copy& each : copies) copy(each.destination, each.source, each.bytes);
  }

  // ---- Execution

  // Runs the operations that `issue` makes, and waits for them.
  virtual void run(const std::function<void()>& issue) = 0;
  // The same, but the back end may record them, and replay them for this key later without calling `issue`. It calls
  // `meanwhile` when the host's part is done, while the GPU may still be at its own. That may issue further operations.
  virtual void run_repeatable(int64_t key, const std::function<void()>& issue,
                              const std::function<void()>& meanwhile) = 0;
  // Does that recording, if it is due, and runs nothing. Recording may wait for every GPU to be idle.
  virtual void prepare_repeatable(int64_t key, const std::function<void()>& issue) = 0;

  // A branch runs beside the main chain of operations. It follows those before its mark(), and may overlap any others
  // until its join(), by the main chain or by another branch. Only for short steps, and not for attention, experts or
  // sums over ranks.
  //
  // Issue it as late as possible. A CUDA graph overlaps kernels' launches only along the chain that was issued first.
  virtual void mark(Branch /*branch*/) {}
  virtual void fork(Branch /*branch*/, const std::function<void()>& issue) { issue(); }
  // Does nothing if the branch is not open.
  virtual void join(Branch /*branch*/) {}

  // ---- Operations

  // Each row of `out` is its token's row of the table times `scale`, repeated to fill the width. The table starts
  // at `first_token`, and tokens outside it get zeros.
  virtual void embed(const Step& step, const Matrix& table, int first_token, float scale, Rows out) = 0;
  // If x is g times wider than the matrix, the i-th of g equal groups of its rows reads the i-th part of x.
  virtual void linear(const Matrix& matrix, const LinearInput& input, Rows out) = 0;
  virtual void rms_norm(Rows x, const float* weight, float epsilon, Rows out) = 0;
  // Adds scale * x to `residual`, and then writes that norm of it to `out`.
  virtual void add_and_norm(Rows x, float scale, Rows residual, const float* weight, float epsilon, Rows out) = 0;
  // Writes each row's sum of squares over `whole_width` to the one column of `means`. Where a row lies on several
  // ranks, their means add up.
  virtual void mean_squares(Rows x, int whole_width, Rows means) = 0;
  virtual void clear(Rows out) = 0;
  // Multiplies each row of x by the sigmoid of its gate. `gates` has one column.
  virtual void sigmoid_gate(Rows gates, Rows x) = 0;
  virtual void gather(Rows x, const int32_t* indices, Rows out) = 0;
  virtual void gather_and_add(Rows x, const int32_t* indices, Rows out) = 0;

  // Of up to kMostTransformsAtOnce parts, which do not overlap.
  virtual void transform_heads(const Step& step, std::initializer_list<TransformedHeads> parts) = 0;
  // Writes only the rows of tokens that complete an entry.
  virtual void compress(const Step& step, const Compression& compression, Rows out) = 0;
  virtual void remember(const Step& step, const RecentRows& rows) = 0;
  virtual void indexer_top_k(const Step& step, const IndexerTopK& selection) = 0;
  virtual void attend(const Step& step, const Attention& attention, Rows queries, Rows out) = 0;
  // Attention over the keys and values that `heads` would make from the cached latents. Here the matrices are absorbed
  // into the queries and the output instead. `out` may start where `queries` does.
  virtual void attend_mla(const Step& step, const Attention& attention, const MlaHeads& heads, Rows queries, Rows out) {
    linear(heads.key_up, queries, heads.absorbed);
    attend(step, attention, heads.absorbed, heads.absorbed);
    linear(heads.value_up, heads.absorbed, out);
  }

  virtual void causal_conv(const Step& step, const CausalConv& conv, Rows out) = 0;
  // Advances each sequence's state over its rows.
  virtual void delta_rule(const Step& step, const DeltaRule& rule, Rows out) = 0;

  // Goes from one block to the next. If there is a `block_output`, the residuals first take it in by `mixes`, [tokens,
  // kHyperMixes]. Then they are mixed into one normalised row, `out`, and `mixes` becomes the connection's own.
  // Without `out` it stops after the first of these steps.
  virtual void mix_residuals(Rows block_output, const HyperConnection& connection, Rows residuals, Rows mixes,
                             Rows out) = 0;
  // If there is a `block_output`, each residual takes it in, times twice the sigmoid of its column of `gates`. Then
  // each is normalised by itself. `weight` is as wide as all of them, like `out`, which may be `residuals`.
  virtual void add_and_norm_each(Rows block_output, Rows gates, Rows residuals, const float* weight, float epsilon,
                                 Rows out) = 0;
  // The sum over the residuals, of which each value is multiplied by the sigmoid of its gate.
  virtual void gate_and_sum(Rows gates, Rows residuals, Rows out) = 0;
  virtual void recall(const Recall& recall, Rows residuals) = 0;

  // `picks` is [tokens, router.picks].
  virtual void route(const Step& step, const Router& router, Rows logits, Pick* picks) = 0;
  // Adds the weighted outputs of the picked experts that are present in the table.
  void add_experts(const ExpertTable& table, Rows x, const Pick* picks, Rows out) {
    add_experts_to(table, x, picks, [out] { return out; });
  }
  // The same, but it calls `get_out` once, as late as it can. That may issue a branch which writes those rows.
  virtual void add_experts_to(const ExpertTable& table, Rows x, const Pick* picks,
                              const std::function<Rows()>& get_out) = 0;
  // Has each worker read its own part of these experts into its cache, in order, until `stop` holds. Only on the CPU.
  virtual void warm_experts(const ExpertTable& /*table*/, std::span<const int> /*experts*/,
                            const std::function<bool()>& /*stop*/) {}
  // Weight bytes that add_experts() has needed so far, counting an expert once per call. Not during run().
  virtual uint64_t expert_bytes_used() = 0;

  // `specs`, their edits and masks, and `samples` are in mapped memory.
  virtual void sample(Rows logits, const SampleSpec* specs, Sample* samples) = 0;
};

}  // namespace tandem
