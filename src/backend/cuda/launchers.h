#pragma once

// One function for each operation of Backend. Each checks shapes, picks tile sizes and queues its kernels, all of
// which run on compute capability 8.0 and up within 99 KB of shared memory. Standard headers stay out, as each
// costs nvcc seconds for every file.

#include "backend/cuda/check.h"
#include "backend/gpu_kernels.h"
#include "backend/gpu_scratch.h"
#include "backend/ops/linear.h"
#include "backend/ops/linear_attention.h"
#include "backend/ops/sampling.h"

namespace tandem::cuda {

// The stream that an operation's kernels join, with a bump allocator over the back end's scratch memory. It is passed
// by value, so what one operation takes is free again when the next one starts.
struct Queue {
  cudaStream_t stream = nullptr;
  int device = 0;
  int multiprocessors = 0;
  std::byte* scratch = nullptr;
  size_t scratch_bytes = 0;
  bool overlap_launches = false;  // see await_earlier_kernels()

  template <class T>
  T* take(size_t count) {
    const size_t bytes = round_up(count * sizeof(T), kScratchAlignment);
    require(bytes <= scratch_bytes, "an operation fits the planned GPU scratch memory");
    auto* taken = reinterpret_cast<T*>(scratch);
    scratch += bytes;
    scratch_bytes -= bytes;
    return taken;
  }
  Rows take_rows(int count, int width) {
    return {take<float>(static_cast<size_t>(count) * width), count, width, width};
  }
};

// A std::function<Rows()>, without its header.
struct LateRows {
  Rows (*get)(const void* context);
  const void* context;
};

void embed(Queue queue, const Step& step, const Matrix& table, int first_token, float scale, Rows out);
// Without x, it only normalises.
void add_and_norm(Queue queue, Rows x, float scale, Rows residual, const float* weight, float epsilon, Rows out);
void mean_squares(Queue queue, Rows x, int whole_width, Rows means);
void clear(Queue queue, Rows out);
void copy_words(Queue queue, const Copy* copies, int count);
void sigmoid_gate(Queue queue, Rows gates, Rows x);
void gather(Queue queue, Rows x, const int32_t* indices, Rows out);
void gather_and_add(Queue queue, Rows x, const int32_t* indices, Rows out);
// Transposes each run of `rows` rows of `stack`, exactly, into a matrix in the scratch memory.
Matrix transpose_each(Queue& queue, const Matrix& stack, int rows);

void linear(Queue queue, const Matrix& matrix, const LinearInput& input, Rows out);

void transform_heads(Queue queue, const Step& step, const TransformedHeads* parts, int count);
void compress(Queue queue, const Step& step, const Compression& compression, Rows out);
void remember(Queue queue, const Step& step, const RecentRows& rows);
void indexer_top_k(Queue queue, const Step& step, const IndexerTopK& selection);
void attend(Queue queue, const Step& step, const Attention& attention, Rows queries, Rows out);
// attend_mla() for a step of one segment, with its keys and values made in the scratch memory.
bool suits_expansion(const Queue& queue, const Attention& attention, const MlaHeads& heads, const StepSegment& segment);
void attend_expanded(Queue queue, const Step& step, const Attention& attention, const MlaHeads& heads, Rows queries,
                     Rows out);

void causal_conv(Queue queue, const Step& step, const CausalConv& conv, Rows out);
void delta_rule(Queue queue, const Step& step, const DeltaRule& rule, Rows out);

void mix_residuals(Queue queue, Rows block_output, const HyperConnection& connection, Rows residuals, Rows mixes,
                   Rows out);
void add_and_norm_each(Queue queue, Rows block_output, Rows gates, Rows residuals, const float* weight, float epsilon,
                       Rows out);
void gate_and_sum(Queue queue, Rows gates, Rows residuals, Rows out);
void recall(Queue queue, const Recall& recall, Rows residuals);

void route(Queue queue, const Step& step, const Router& router, Rows logits, Pick* picks);
void add_experts(Queue queue, const ExpertTable& table, Rows x, const Pick* picks, LateRows out,
                 unsigned long long* bytes_used);
void fetch_tails(Queue queue, const TailFetch& fetch);

void sample(Queue queue, Rows logits, const SampleSpec* specs, Sample* samples);

// Of the code that this GPU runs.
ComputeCapability compiled_capability();

// For measuring ceilings. burst() returns how many operations it queued.
void read_memory(Queue queue, const std::byte* memory, size_t bytes);
double burst(Queue queue);

}  // namespace tandem::cuda
