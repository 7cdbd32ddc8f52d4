#include "backend/cuda/row_norm.cuh"
#include "formats/catalog.h"

namespace tandem::cuda {
namespace {

constexpr int kThreads = 256;

// Every element-wise operation: out[row, column] = cell(row, column), with the functors below as cells. Grid x runs
// over rows, and y over runs of columns. A thread computes all its values before it stores any, so that its loads
// overlap even where `out` is also an input.
template <int ColumnsPerThread, class Cell>
__global__ void map_kernel(Rows out, Cell cell) {
  await_earlier_kernels();
  const int first = blockIdx.y * kThreads * ColumnsPerThread + threadIdx.x;
  float values[ColumnsPerThread];
#pragma unroll
  for (int i = 0; i < ColumnsPerThread; ++i) {
    if (first + i * kThreads < out.width) values[i] = cell(blockIdx.x, first + i * kThreads);
  }
#pragma unroll
  for (int i = 0; i < ColumnsPerThread; ++i) {
    if (first + i * kThreads < out.width) out.row(blockIdx.x)[first + i * kThreads] = values[i];
  }
}

template <int ColumnsPerThread = 4, class Cell>
void map(const char* name, const Queue& queue, Rows out, const Cell& cell) {
  const dim3 grid(out.count, ceil_div(out.width, kThreads * ColumnsPerThread));
  launch(name, map_kernel<ColumnsPerThread, Cell>, queue, grid, kThreads, 0, out, cell);
}

// Dequantises one weight of any format. It is slow, but an embedding needs only one row for each token.
__device__ __noinline__ float weight_of(Matrix matrix, int row, int column) {
  float weight = 0;
  AllFormats::visit(matrix.format, [&]<class F>(F) {
    weight = weight_at<F>(matrix, matrix.panel(row / kPanelRows), row % kPanelRows, column);
  });
  return weight;
}

struct Embedded {
  const StepToken* tokens;
  Matrix table;
  int first_token;
  float scale;
  __device__ float operator()(int row, int column) const {
    const int id = tokens[row].id - first_token;
    return id >= 0 && id < table.rows ? scale * weight_of(table, id, column % table.columns) : 0;
  }
};

// The words of the packed panels of transpose_each()'s result, which is BF16 or FP32.
struct Transposed {
  Matrix stack;
  int rows;
  bool as_bf16;
  __device__ float operator()(int panel, int word) const {
    const int row = panel * kPanelRows + word % kPanelRows;
    const auto weight = [&](int column) {
      return weight_of(stack, row / stack.columns * rows + column, row % stack.columns);
    };
    const int line = word / kPanelRows;
    return as_bf16 ? float_of(bits_of(weight(2 * line)) >> 16 | bits_of(weight(2 * line + 1))) : weight(line);
  }
};

struct Zero {
  __device__ float operator()(int, int) const { return 0; }
};

struct SigmoidGated {
  Rows gates;
  Rows x;
  __device__ float operator()(int row, int column) const { return x.row(row)[column] * sigmoid(*gates.row(row)); }
};

struct GatedSum {
  Rows gates;
  Rows residuals;
  __device__ float operator()(int row, int column) const {
    return gated_sum(gates.row(row) + column, residuals.row(row) + column, residuals.width / kResiduals);
  }
};

struct Gathered {
  Rows x;
  const int32_t* indices;
  __device__ float operator()(int row, int column) const { return x.row(indices[row])[column]; }
};

struct GatheredSum {
  Gathered gathered;
  Rows own;
  __device__ float operator()(int row, int column) const { return own.row(row)[column] + gathered(row, column); }
};

// Grid x runs over rows, and y over the residuals of a row. `out` may be `residual`.
__global__ void __launch_bounds__(RowNorm::kMostThreads)
    add_and_norm_kernel(Rows x, float scale, Rows gates, Rows residual, const float* weight, float epsilon, Rows out) {
  const int first = blockIdx.y * out.width;
  const RowNorm norm(weight + first, out.width);
  await_earlier_kernels();
  float* row = residual.row(blockIdx.x) + first;
  const bool adds = x.data != nullptr;
  if (adds && gates.data != nullptr) scale *= sigmoid(gates.row(blockIdx.x)[blockIdx.y]);
  const auto sum_at = [&](int column) {
    return add_times(quad_at(row, column), scale, adds ? quad_at(x.row(blockIdx.x), column) : float4{});
  };
  float4 held[RowNorm::kHeld];
#pragma unroll
  for (int i = 0; i < RowNorm::kHeld; ++i) held[i] = norm.column(i) < out.width ? sum_at(norm.column(i)) : float4{};
#pragma unroll
  for (int i = 0; i < RowNorm::kHeld; ++i) {
    if (adds && norm.column(i) < out.width) quad_at(row, norm.column(i)) = held[i];
  }
  norm.write(
      held, [&](int column) { return quad_at(row, column) = sum_at(column); }, epsilon, out.row(blockIdx.x) + first);
}

void start_norms(const Queue& queue, int residuals, Rows x, float scale, Rows gates, Rows residual, const float* weight,
                 float epsilon, Rows out) {
  out.width /= residuals;
  require(vectorizable(x) && vectorizable(residual) && vectorizable(out) && out.width % 4 == 0,
          "rows of a norm are aligned");
  launch("a norm", add_and_norm_kernel, queue, dim3(out.count, residuals), RowNorm::threads_for(out.width), 0, x, scale,
         gates, residual, weight, epsilon, out);
}

__global__ void __launch_bounds__(RowNorm::kMostThreads) mean_squares_kernel(Rows x, int whole_width, Rows means) {
  await_earlier_kernels();
  const auto squares_at = [&](int i) {
    const float4 quad = RowNorm::column(i) < x.width ? quad_at(x.row(blockIdx.x), RowNorm::column(i)) : float4{};
    return dot(quad, quad);
  };
  float squares = 0;
#pragma unroll 1
  for (int i = 0; RowNorm::column(i) < x.width; i += 2) squares += squares_at(i) + squares_at(i + 1);
  squares = block_reduce(squares, Sum{});
  if (threadIdx.x == 0) *means.row(blockIdx.x) = __fdividef(squares, whole_width);
}

struct FewCopies {
  static constexpr int kMost = 32;
  Copy of[kMost];
};

// Grid y runs over the copies.
__global__ void copy_words_kernel(const __grid_constant__ FewCopies copies) {
  await_earlier_kernels();
  const Copy& copy = copies.of[blockIdx.y];
  const size_t word = blockIdx.x * blockDim.x + threadIdx.x;
  if (word < copy.bytes / sizeof(int))
    static_cast<int*>(copy.destination)[word] = static_cast<const int*>(copy.source)[word];
}

}  // namespace

void embed(Queue queue, const Step& step, const Matrix& table, int first_token, float scale, Rows out) {
  map<1>("embedding", queue, out, Embedded{step.tokens, table, first_token, scale});
}

void add_and_norm(Queue queue, Rows x, float scale, Rows residual, const float* weight, float epsilon, Rows out) {
  start_norms(queue, 1, x, scale, {}, residual, weight, epsilon, out);
}

void add_and_norm_each(Queue queue, Rows block_output, Rows gates, Rows residuals, const float* weight, float epsilon,
                       Rows out) {
  start_norms(queue, kResiduals, block_output, 2, gates, residuals, weight, epsilon, out);
}

void mean_squares(Queue queue, Rows x, int whole_width, Rows means) {
  require(vectorizable(x) && x.width % 4 == 0, "rows of a norm are aligned");
  launch("a norm", mean_squares_kernel, queue, x.count, RowNorm::threads_for(x.width), 0, x, whole_width, means);
}

void clear(Queue queue, Rows out) { map("clearing", queue, out, Zero{}); }

void copy_words(Queue queue, const Copy* copies, int count) {
  for (int first = 0; first < count; first += FewCopies::kMost) {
    FewCopies few{};
    size_t most_bytes = 1;
    const int taken = lesser(count - first, FewCopies::kMost);
    for (int i = 0; i < taken; ++i) most_bytes = greater(most_bytes, (few.of[i] = copies[first + i]).bytes);
    launch("a copy", copy_words_kernel, queue, dim3(ceil_div(most_bytes, sizeof(int) * kThreads), taken), kThreads, 0,
           few);
  }
}

void sigmoid_gate(Queue queue, Rows gates, Rows x) { map("a gate", queue, x, SigmoidGated{gates, x}); }

void gate_and_sum(Queue queue, Rows gates, Rows residuals, Rows out) {
  map<1>("summing residuals", queue, out, GatedSum{gates, residuals});
}

void gather(Queue queue, Rows x, const int32_t* indices, Rows out) {
  map("gathering", queue, out, Gathered{x, indices});
}

void gather_and_add(Queue queue, Rows x, const int32_t* indices, Rows out) {
  map("gathering", queue, out, GatheredSum{{x, indices}, out});
}

Matrix transpose_each(Queue& queue, const Matrix& stack, int rows) {
  const bool as_bf16 = stack.format == Format::kBf16;
  Matrix result = Matrix::shaped(as_bf16 ? Format::kBf16 : Format::kF32, stack.rows / rows * stack.columns, rows);
  const Rows words = queue.take_rows(result.panels(), result.panel_bytes / sizeof(float));
  map("transposing weights", queue, words, Transposed{stack, rows, as_bf16});
  result.data = reinterpret_cast<const std::byte*>(words.data);
  return result;
}

}  // namespace tandem::cuda
