#include "backend/cuda/device.cuh"
#include "formats/catalog.h"

namespace tandem::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kColumnsPerThread = 4;

// Every element-wise operation: out[row, column] = cell(row, column), with the functors below as cells. Grid x runs
// over rows, and y over runs of 1,024 columns. A thread computes all its values before it stores any, so that its loads
// overlap even where `out` is also an input.
template <class Cell>
__global__ void map_kernel(Rows out, Cell cell) {
  await_earlier_kernels();
  const int first = blockIdx.y * kThreads * kColumnsPerThread + threadIdx.x;
  float values[kColumnsPerThread];
#pragma unroll
  for (int i = 0; i < kColumnsPerThread; ++i) {
    if (first + i * kThreads < out.width) values[i] = cell(blockIdx.x, first + i * kThreads);
  }
#pragma unroll
  for (int i = 0; i < kColumnsPerThread; ++i) {
    if (first + i * kThreads < out.width) out.row(blockIdx.x)[first + i * kThreads] = values[i];
  }
}

template <class Cell>
void map(const char* name, const Queue& queue, Rows out, const Cell& cell) {
  const dim3 grid(out.count, ceil_div(out.width, kThreads * kColumnsPerThread));
  launch(name, map_kernel<Cell>, queue, grid, kThreads, 0, out, cell);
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

struct ScaledSum {
  Rows base;
  Rows x;
  float scale;
  __device__ float operator()(int row, int column) const { return base.row(row)[column] + scale * x.row(row)[column]; }
};

struct Gated {
  Rows gate_up;
  float limit;
  __device__ float operator()(int row, int column) const {
    return tandem::swiglu(gate_up.row(row)[column], gate_up.row(row)[gate_up.width / 2 + column], limit);
  }
};

struct SigmoidGated {
  Rows gates;
  Rows x;
  __device__ float operator()(int row, int column) const {
    return x.row(row)[column] * sigmoid(gates.row(row)[gates.width == 1 ? 0 : column]);
  }
};

struct Filtered {
  const StepToken* tokens;
  CausalConv conv;
  __device__ float operator()(int row, int column) const { return conv.filter(tokens[row], row, column); }
};

struct Gathered {
  Rows x;
  const int32_t* indices;
  __device__ float operator()(int row, int column) const { return x.row(indices[row])[column]; }
};

struct Normalized {
  Rows x;
  Rows means;
  const float* weight;
  float epsilon;
  __device__ float operator()(int row, int column) const {
    return x.row(row)[column] * rsqrtf(*means.row(row) + epsilon) * weight[column];
  }
};

// The norms give each row one block, of this many threads.
int threads_for(Rows x) { return lesser(round_up(x.width, kWarp), 1024); }

__device__ float sum_of_squares(Rows x) {
  const float* row = x.row(blockIdx.x);
  float squares = 0;
  for (int i = threadIdx.x; i < x.width; i += blockDim.x) squares += row[i] * row[i];
  return block_reduce(squares, Sum{});
}

// The first half of an RMS norm whose rows are split over ranks: means[row] = sum(x[row]^2) / whole_width. The ranks
// then add up their means, and Normalized does the rest.
__global__ void mean_squares_kernel(Rows x, int whole_width, Rows means) {
  await_earlier_kernels();
  const float squares = sum_of_squares(x);
  if (threadIdx.x == 0) *means.row(blockIdx.x) = squares / whole_width;
}

// out[row] = x[row] / rms(x[row]) * weight, with a block for each row. `weight` is [width], and `out` may be `x`.
__global__ void rms_norm_kernel(Rows x, const float* weight, float epsilon, Rows out) {
  if (blockIdx.x == 0) prefetch(weight, x.width);
  await_earlier_kernels();
  const float* row = x.row(blockIdx.x);
  const float factor = rsqrtf(sum_of_squares(x) / x.width + epsilon);
  for (int i = threadIdx.x; i < x.width; i += blockDim.x) out.row(blockIdx.x)[i] = row[i] * factor * weight[i];
}

}  // namespace

void embed(Queue queue, const Step& step, const Matrix& table, int first_token, float scale, Rows out) {
  map("embedding", queue, out, Embedded{step.tokens, table, first_token, scale});
}

void rms_norm(Queue queue, Rows x, const float* weight, float epsilon, Rows out) {
  launch("a norm", rms_norm_kernel, queue, x.count, threads_for(x), 0, x, weight, epsilon, out);
}

void mean_squares(Queue queue, Rows x, int whole_width, Rows means) {
  launch("a norm", mean_squares_kernel, queue, x.count, threads_for(x), 0, x, whole_width, means);
}

void normalize(Queue queue, Rows means, const float* weight, float epsilon, Rows x) {
  map("a norm", queue, x, Normalized{x, means, weight, epsilon});
}

void clear(Queue queue, Rows out) { map("clearing", queue, out, Zero{}); }

void add_scaled(Queue queue, Rows x, float scale, Rows out) { map("adding", queue, out, ScaledSum{out, x, scale}); }

void swiglu(Queue queue, Rows gate_up, float limit, Rows out) { map("SwiGLU", queue, out, Gated{gate_up, limit}); }

void sigmoid_gate(Queue queue, Rows gates, Rows x) { map("a gate", queue, x, SigmoidGated{gates, x}); }

void causal_conv(Queue queue, const Step& step, const CausalConv& conv, Rows out) {
  map("a causal convolution", queue, out, Filtered{step.tokens, conv});
}

void gather(Queue queue, Rows x, const int32_t* indices, Rows out) {
  map("gathering", queue, out, Gathered{x, indices});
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
