// Chooses the kernel for a dense product, and prepares its input.

#include "backend/cuda/gemm/work.cuh"

namespace tandem::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRunColumns = 8 * kThreads;

// Four values of a LinearInput, as they are loaded.
struct InputQuad {
  float4 x{};
  float4 operands{};

  __device__ __forceinline__ InputQuad(const LinearInput& input, int row, int column, bool valid) {
    if (valid) x = quad_at(input.x.row(row), column);
    if (valid && input.prologue != Prologue::kNone) operands = quad_at(input.operand_row(row), column);
  }

  // A norm's factor is left to the caller.
  __device__ __forceinline__ float4 after(Prologue prologue, float limit) const {
    const auto each = [&](const auto& f) {
      return float4{f(x.x, operands.x), f(x.y, operands.y), f(x.z, operands.z), f(x.w, operands.w)};
    };
    if (prologue == Prologue::kNone) return x;
    if (prologue == Prologue::kRmsNorm) return times(x, operands);
    if (prologue == Prologue::kSwiglu) return each([&](float up, float gate) { return fast_swiglu(gate, up, limit); });
    return each([](float value, float gate) { return value * fast_sigmoid(gate); });
  }
};

// Grid x runs over the rows of `out`, and the blocks of grid y take its columns in turn. With a norm there is just one.
__global__ void __launch_bounds__(kThreads)
    round_kernel(const __grid_constant__ LinearInput input, const int* rows, RoundedRows out) {
  await_earlier_kernels();
  const int row = rows != nullptr ? rows[blockIdx.x] : blockIdx.x;
  const int width = input.x.width;
  float factor = 1;
  if (input.prologue == Prologue::kRmsNorm) {
    float squares = 0;
#pragma unroll 1
    for (int column = 4 * threadIdx.x; column < width; column += 4 * kThreads)
      squares += dot(quad_at(input.x.row(row), column), quad_at(input.x.row(row), column));
    factor = rsqrtf(__fdividef(block_reduce(squares, Sum{}), width) + input.constant);
  }
#pragma unroll 1
  for (int place = blockIdx.y * kRunColumns + 8 * threadIdx.x; place < out.stride; place += gridDim.y * kRunColumns) {
    const int column = place / kBlockColumns * kBlockColumns + threadIdx.x % 4 * 4;
    const InputQuad first(input, row, column, column < width);
    const InputQuad second(input, row, column + 16, column + 16 < width);
    const float4 a = add_times({}, factor, first.after(input.prologue, input.constant));
    const float4 b = add_times({}, factor, second.after(input.prologue, input.constant));
    *reinterpret_cast<uint4*>(out.row(blockIdx.x) + place) = {pack_bf16(a.x, a.y), pack_bf16(a.z, a.w),
                                                              pack_bf16(b.x, b.y), pack_bf16(b.z, b.w)};
  }
}

// GEMM's blocks are large, so a short step gives it too few of them, except for a matrix such as the LM head.
bool suits_gemm(const Queue& queue, const Matrix& matrix, int tokens) {
  constexpr int kBlockRows = 256;
  return tokens > kShortStepRows || (tokens > kShortTile && 5 * matrix.rows > 4 * kBlockRows * queue.multiprocessors);
}

}  // namespace

void round_rows(const Queue& queue, const LinearInput& input, const int* rows, RoundedRows out) {
  require(vectorizable(input), "rows of a product are aligned");
  const int runs = input.prologue == Prologue::kRmsNorm ? 1 : ceil_div(out.stride, kRunColumns);
  launch("rounding a product's input", round_kernel, queue, dim3(out.count, runs), kThreads, 0, input, rows, out);
}

void linear(Queue queue, const Matrix& matrix, const LinearInput& input, Rows out) {
  const Rows x = input.x;
  require(input.prologue != Prologue::kRmsNorm || x.width == matrix.columns, "a product normalises whole rows");
  const auto product = [&](int tile_tokens) {
    return Product{matrix, matrix.rows / (x.width / matrix.columns), x.count, tile_tokens};
  };
  if (x.count <= kPairTile && (input.prologue == Prologue::kNone || input.prologue == Prologue::kRmsNorm))
    return gemv(queue, product(kPairTile), input, GemmOutput::floats(out));
  const RoundedRows rounded = RoundedRows::take(queue, x.count, x.width);
  round_rows(queue, input, nullptr, rounded);
  if (!suits_gemm(queue, matrix, x.count))
    return gemv(queue,
                product(x.count <= kNarrowTile       ? kNarrowTile
                        : x.count <= 2 * kNarrowTile ? 2 * kNarrowTile
                                                     : kShortTile),
                rounded, GemmOutput::floats(out));
  require(vectorizable(out), "rows of a product are aligned");
  gemm(queue, product(kWideTile), rounded, GemmOutput::floats(out));
}

}  // namespace tandem::cuda
