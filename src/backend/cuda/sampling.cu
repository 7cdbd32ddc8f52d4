#include "backend/cuda/radix_select.cuh"

namespace tandem::cuda {
namespace {

constexpr int kThreads = 1024;  // a block for each row

template <class T, class Op, class Term>
__device__ __forceinline__ T reduce_row(int count, T start, Op op, Term term) {
#pragma unroll 8
  for (int i = threadIdx.x; i < count; i += kThreads) start = op(start, term(i));
  return block_reduce(start, op);
}

// The mask is in host memory, so a warp reads 32 of its words at once and passes them round.
__device__ void apply_mask(const uint32_t* allowed, int count, float* values) {
  const int words = ceil_div(count, kWarp);
  for (int first = warp_index() * kWarp; first < words; first += kThreads) {
    const uint32_t mine = first + lane_index() < words ? allowed[first + lane_index()] : 0;
    for (int word = 0; word < kWarp; ++word) {
      const int token = (first + word) * kWarp + lane_index();
      if ((__shfl_sync(kAllLanes, mine, word) >> lane_index() & 1) == 0 && token < count) values[token] = -INFINITY;
    }
  }
  __syncthreads();
}

// A block applies the penalties, mask, temperature and cuts, and draws by Gumbel-max. The cuts of top-k and top-p come
// from a radix search, so nothing is sorted. `values` is scratch memory for one row. Returns -1 if no token is left.
__device__ int draw(const float* logits, int count, const SampleSpec& spec, float* values) {
  for (int i = threadIdx.x; i < count; i += kThreads) values[i] = logits[i];
  __syncthreads();
  for (int i = threadIdx.x; i < spec.edit_count; i += kThreads) {
    const LogitEdit edit = spec.edits[i];
    values[edit.token] = edit.apply(logits[edit.token]);
  }
  __syncthreads();
  if (spec.allowed != nullptr) apply_mask(spec.allowed, count, values);
  const int best = index_of(reduce_row(count, SortKey{0}, Max{}, [&](int i) { return sort_key(values[i], i); }));
  const float peak = values[best];
  if (!isfinite(peak)) return -1;
  if (spec.temperature == 0) return best;

  __syncthreads();
  for (int i = threadIdx.x; i < count; i += kThreads) values[i] = (values[i] - peak) / spec.temperature;
  uint32_t cut = order_key(logf(spec.min_p));
  if (spec.top_k > 0 && spec.top_k < count) {
    cut = max(cut, find_cut(values, count, spec.top_k, [](float) { return 1U; }).key);
  }
  if (spec.top_p < 1) {
    // Probabilities in units of 2^-31: integer sums do not depend on the order of the atomics.
    const float unit = 0x1p31F / reduce_row(count, 0.0F, Sum{}, [&](int i) { return __expf(values[i]); });
    const auto mass_of = [&](float value) { return __float2uint_rn(__expf(value) * unit); };
    cut = max(cut, find_cut(values, count, max(1U, __float2uint_ru(spec.top_p * 0x1p31F)), mass_of).key);
  }
  return index_of(reduce_row(count, SortKey{0}, Max{}, [&](int i) {
    return order_key(values[i]) >= cut ? sort_key(values[i] + spec.gumbel_noise(i), i) : SortKey{0};
  }));
}

// Samples one token and its log-probabilities for each row of `all_logits`, [rows, vocabulary], with a block for each.
// `specs` and `samples` are in pinned RAM, so a replayed graph sees each step's settings, and the host needs no copy of
// the result.
__global__ void __launch_bounds__(kThreads)
    sample_kernel(Rows all_logits, const SampleSpec* specs, Rows scratch, Sample* samples) {
  __shared__ uint32_t spec_words[sizeof(SampleSpec) / 4];  // read from the host once
  await_earlier_kernels();
  if (threadIdx.x < sizeof(SampleSpec) / 4) {
    spec_words[threadIdx.x] = reinterpret_cast<const uint32_t*>(specs + blockIdx.x)[threadIdx.x];
  }
  const float* logits = all_logits.row(blockIdx.x);
  const int count = all_logits.width;
  Sample& result = samples[blockIdx.x];
  const auto report = [](TokenLogprob& target, TokenLogprob value) {
    if (threadIdx.x == 0) target = value;
  };

  // Any value that is not finite ranks first.
  const int best = index_of(reduce_row(count, SortKey{0}, Max{},
                                       [&](int i) { return sort_key(isfinite(logits[i]) ? logits[i] : INFINITY, i); }));
  const float peak = logits[best];
  if (!isfinite(peak)) return report(result.chosen, {-1, 0});
  const auto spec = load_as<SampleSpec>(spec_words);
  const float log_total = logf(reduce_row(count, 0.0F, Sum{}, [&](int i) { return __expf(logits[i] - peak); }));
  const auto scored = [&](int token) { return TokenLogprob{token, token < 0 ? 0 : logits[token] - peak - log_total}; };

  SortKey previous = ~SortKey{0};
  for (int place = 0; place < spec.top_count; ++place) {
    previous = reduce_row(count, SortKey{0}, Max{}, [&](int i) {
      const SortKey key = sort_key(logits[i], i);
      return key < previous ? key : SortKey{0};
    });
    report(result.top[place], scored(index_of(previous)));
  }

  int token = spec.given_token;
  if (token < 0) {
    const bool plain = spec.temperature == 0 && spec.edit_count == 0 && spec.allowed == nullptr;
    token = plain ? best : draw(logits, count, spec, scratch.row(blockIdx.x));
  }
  report(result.chosen, scored(token));
}

}  // namespace

void sample(Queue queue, Rows logits, const SampleSpec* specs, Sample* samples) {
  const Rows scratch = queue.take_rows(logits.count, logits.width);
  launch("sampling", sample_kernel, queue, logits.count, kThreads, 0, logits, specs, scratch, samples);
}

}  // namespace tandem::cuda
