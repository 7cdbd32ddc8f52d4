#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "backend/cpu/gemm.h"
#include "backend/cpu/slice_homes.h"
#include "backend/ops/limits.h"
#include "backend/ops/moe.h"

namespace tandem::cpu {

// The MoE layer on the CPU. x and `out` are [tokens, hidden], and `picks` is [tokens, table.picks]. Tokens are grouped
// by expert, so that a weight is read from RAM once for many of them. Three parallel phases follow: gate and up, down,
// and the weighted sum. Each token's sum runs in order of expert, whatever the number of threads.
//
// It owns the intermediate results, and keeps their memory from call to call.
class ExpertRunner {
 public:
  explicit ExpertRunner(const Context& context) : context_(context), homes_(context.pool.groups()) {}

  void add_experts(const ExpertTable& table, Rows x, const Pick* picks, Rows out);
  // See Backend::warm_experts().
  void warm(const ExpertTable& table, std::span<const int> experts, const std::function<bool()>& stop);
  [[nodiscard]] uint64_t bytes_used() const { return bytes_used_; }

  // An upper bound on the memory that the runner takes.
  static size_t scratch_bytes(const StepLimits& limits);

 private:
  struct Assignment {
    int token;
    float weight;
  };
  // Assignments [first, first + count) go to one expert.
  struct Group {
    int expert;
    const ExpertSlice* slices;
    int first;
    int count;
  };
  // Groups that are computed together, which bounds the intermediate results.
  struct Wave {
    std::span<const Group> groups;
    int first;
    int count;
  };
  // One slice of one group's expert.
  struct Part {
    const Group* group;
    int slice;
  };

  [[nodiscard]] const FormatKernels& kernels_for(Format format) const {
    return context_.kernels.of(format, usual_tokens_);
  }
  void group_by_expert(const ExpertTable& table, int tokens, const Pick* picks);
  void encode_inputs(const ExpertSlice& shape, Rows x);
  [[nodiscard]] int workers_of(int home) const {
    return static_cast<int>(context_.pool.groups()[home].processors.size());
  }
  void order_parts(const ExpertTable& table, const Wave& wave);
  template <class Pieces, class Body>
  void for_each_piece(const ExpertTable& table, const Pieces& pieces_of, const Body& body);
  void gate_and_up(const ExpertTable& table, const Wave& wave);
  void down(const ExpertTable& table, const Wave& wave);
  void sum(const ExpertTable& table, const Wave& wave, Rows out);

  Context context_;
  SliceHomes homes_;
  uint64_t bytes_used_ = 0;
  int usual_tokens_ = 0;  // of an expert, in this call
  std::vector<int> cursors_;
  std::vector<Assignment> assignments_;
  std::vector<Group> groups_;
  std::vector<int> slice_starts_;  // in the expert's width, in whole blocks, with its end last
  std::vector<Part> parts_;        // of the current wave, in order of their home group of workers
  // For each group of workers, where its parts end, and their tasks.
  std::vector<int> part_ends_;
  std::vector<int> task_ends_;
  EncodedRows gate_inputs_;
  EncodedRows up_inputs_;  // only where gate and up differ in format
  EncodedRows activations_;
  std::vector<float> outputs_;  // [slice, assignment of the wave, hidden]
};

}  // namespace tandem::cpu
