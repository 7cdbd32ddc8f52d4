// Dense MLA for a long segment. Absorbed, a head spends 1,088 multiplications on each pair of a token and a key. With
// its keys and values made first it spends 320, which repays making them after a few hundred tokens.

#include "backend/cuda/attention/entries.cuh"
#include "backend/cuda/attention/kernels.h"
#include "backend/cuda/gemm/gemm.h"

namespace tandem::cuda {
namespace {

constexpr int kHeadDim = 128;
constexpr int kLeastRows = 512;
constexpr int kLeastHeadsAtOnce = 2;

// Copies a sequence's entries out of their pages, with a block for each. The latents become gemm()'s input, and the
// positional columns go to the end of each row of `expanded`.
__global__ void gather_kernel(Step step, PagedCache cache, int slot, int latent, RoundedRows latents, Bf16* expanded,
                              int width) {
  await_earlier_kernels();
  const int column = 8 * threadIdx.x;
  const uint4 octet = load_octet(cache, cache.entry(step, slot, blockIdx.x), column);
  if (column >= latent) {
    *reinterpret_cast<uint4*>(expanded + static_cast<size_t>(blockIdx.x) * width + width - cache.width + column) =
        octet;
    return;
  }
  Bf16* row = latents.row(blockIdx.x);
  *reinterpret_cast<uint2*>(row + RoundedRows::place_of(column)) = {octet.x, octet.y};
  *reinterpret_cast<uint2*>(row + RoundedRows::place_of(column + 4)) = {octet.z, octet.w};
}

// How many heads have room for their keys and values at once. An eighth of the scratch memory is left for splits.
int heads_at_once(const Queue& queue, const Attention& attention, const StepSegment& segment) {
  const size_t keys = round_up(segment.end(), kPageTokens);
  const size_t room = queue.scratch_bytes / 8 * 7;
  const size_t shared = keys * attention.entries.width * sizeof(Bf16);
  const size_t of_head = keys * 2 * kHeadDim * sizeof(Bf16) + sizeof(float) * kHeadDim * attention.head_dim;
  return shared < room ? lesser<size_t>((room - shared) / of_head, attention.heads) : 0;
}

Matrix rows_of(Matrix matrix, int first, int count) {
  matrix.data = matrix.panel(first / kPanelRows);
  matrix.rows = count;
  return matrix;
}

}  // namespace

bool suits_expansion(const Queue& queue, const Attention& attention, const MlaHeads& heads,
                     const StepSegment& segment) {
  const bool dense = segment.end() <= attention.most_entries();
  const bool fits = heads.key_up.columns == kHeadDim && heads.value_up.rows == attention.heads * kHeadDim &&
                    attention.head_dim % kBlockColumns == 0 && attention.positional_dim > 0;
  return dense && fits && segment.rows >= kLeastRows && heads_at_once(queue, attention, segment) >= kLeastHeadsAtOnce;
}

void attend_expanded(Queue queue, const Step& step, const Attention& attention, const MlaHeads& heads, Rows queries,
                     Rows out) {
  const StepSegment& segment = step.segments[0];
  const int keys = segment.end();
  const int latent = attention.head_dim;
  const int at_once = ceil_div(attention.heads, ceil_div(attention.heads, heads_at_once(queue, attention, segment)));
  const int value_column = at_once * kHeadDim;
  const int width = 2 * value_column + attention.positional_dim;
  const RoundedRows latents = RoundedRows::take(queue, keys, latent);
  Bf16* expanded = queue.take<Bf16>(static_cast<size_t>(round_up(keys, kPageTokens)) * width);
  launch("gathering latents", gather_kernel, queue, keys, attention.entries.width / 8, 0, step, attention.entries,
         segment.slot, latent, latents, expanded, width);

  Step in_order = step;
  in_order.page_table = nullptr;
  for (int first = 0; first < attention.heads; first += at_once) {
    const int count = lesser(at_once, attention.heads - first);
    Queue rest = queue;
    const auto expand = [&](const Matrix& matrix, int column) {
      gemm(rest, {matrix, matrix.rows, keys, kWideTile}, latents, {GemmOutput::kBf16, expanded + column, width});
    };
    expand(transpose_each(rest, rows_of(heads.key_up, first * latent, count * latent), latent), 0);
    expand(rows_of(heads.value_up, first * kHeadDim, count * kHeadDim), value_column);
    const int positional = attention.positional_dim;
    attend_prefill(rest, in_order,
                   {.heads = count,
                    .kv_heads = count,
                    .head_dim = kHeadDim,
                    .value_column = value_column,
                    .scale = attention.scale,
                    .entries = {reinterpret_cast<std::byte*>(expanded), sizeof(Bf16) * kPageTokens * width, width, 1},
                    .positional_dim = positional,
                    .positional_queries = attention.positional_queries.columns(first * positional, count * positional)},
                   queries.columns(first * kHeadDim, count * kHeadDim),
                   out.columns(first * kHeadDim, count * kHeadDim));
  }
}

}  // namespace tandem::cuda
