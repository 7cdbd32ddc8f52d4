#include "backend/cuda/radix_select.cuh"

namespace tandem::cuda {
namespace {

constexpr int kThreads = 1024;

// The tokens that one block of a row's team takes.
struct Share {
  Team team;
  int begin;
  int end;

  template <class T, class Op, class Term>
  __device__ __forceinline__ T reduce(Op op, Term term) {
    T own{};
#pragma unroll 4
    for (int i = begin + threadIdx.x; i < end; i += kThreads) own = op(own, term(i));
    return team.reduce(own, op);
  }
};

// The mask is in host memory, so a warp reads 32 of its words at once and passes them round.
__device__ void apply_mask(const uint32_t* allowed, const Share& share, float* values) {
  const int end = ceil_div(share.end, kWarp);
  for (int first = ceil_div(share.begin, kWarp) + warp_index() * kWarp; first < end; first += kThreads) {
    const uint32_t mine = first + lane_index() < end ? allowed[first + lane_index()] : 0;
    for (int word = 0; word < kWarp; ++word) {
      const int token = (first + word) * kWarp + lane_index();
      if ((__shfl_sync(kAllLanes, mine, word) >> lane_index() & 1) == 0 && token < share.end) values[token] = -INFINITY;
    }
  }
  __syncthreads();
}

// Applies the penalties, mask, temperature and cuts, and draws by Gumbel-max. The cuts of top-k and top-p come from a
// radix search, so nothing is sorted. `values` is scratch memory for one row. Returns -1 if no token is left.
__device__ int draw(Share& share, const float* logits, int count, SortKey best, const SampleSpec& spec, float* values) {
  Team& team = share.team;
  const float* edited = logits;
  if (spec.edit_count > 0 || spec.allowed != nullptr) {
    edited = values;
    for (int i = share.begin + threadIdx.x; i < share.end; i += kThreads) values[i] = logits[i];
    team.sync();
    for (int i = team.rank() * kThreads + threadIdx.x; i < spec.edit_count; i += team.size() * kThreads) {
      const LogitEdit edit = spec.edits[i];
      values[edit.token] = edit.apply(logits[edit.token]);
    }
    if (spec.edit_count > 0) team.sync();
    if (spec.allowed != nullptr) apply_mask(spec.allowed, share, values);
    best = share.reduce<SortKey>(Max{}, [&](int i) { return sort_key(values[i], i); });
  }
  const float peak = value_of(best);
  if (!isfinite(peak)) return -1;
  if (spec.temperature == 0) return index_of(best);

  for (int i = share.begin + threadIdx.x; i < share.end; i += kThreads)
    values[i] = (edited[i] - peak) / spec.temperature;
  uint32_t cut = order_key(logf(spec.min_p));
  const auto raise_cut = [&](uint32_t target, const auto& weight_of) {
    cut = max(cut, find_cut(team, values + share.begin, share.end - share.begin, target, weight_of).key);
  };
  if (spec.top_k > 0 && spec.top_k < count) raise_cut(spec.top_k, [](float) { return 1U; });
  if (spec.top_p < 1) {
    // Probabilities in units of 2^-31: integer sums do not depend on the order of the atomics.
    const float unit = 0x1p31F / share.reduce<float>(Sum{}, [&](int i) { return __expf(values[i]); });
    raise_cut(max(1U, __float2uint_ru(spec.top_p * 0x1p31F)),
              [&](float value) { return __float2uint_rn(__expf(value) * unit); });
  }
  return index_of(share.reduce<SortKey>(Max{}, [&](int i) {
    return order_key(values[i]) >= cut ? sort_key(values[i] + spec.gumbel_noise(i), i) : SortKey{0};
  }));
}

// A block calls take(place, key) for the `wanted` highest of some keys, in order.
template <class KeyOf, class Take>
__device__ __forceinline__ void for_highest(int wanted, int begin, int end, const KeyOf& key_of, const Take& take) {
  SortKey previous = ~SortKey{0};
  for (int place = 0; place < wanted; ++place) {
    SortKey best = 0;
    for (int i = begin + threadIdx.x; i < end; i += kThreads) best = key_of(i) < previous ? max(best, key_of(i)) : best;
    previous = block_reduce(best, Max{});
    if (threadIdx.x == 0) take(place, previous);
  }
}

// Samples one token and its log-probabilities for each row of `all_logits`, [rows, vocabulary], with a team for each.
// `samples` is in pinned RAM, so the host needs no copy of
// the result. `lists` has room for each block's likeliest tokens.
__global__ void __launch_bounds__(kThreads) sample_kernel(Rows all_logits, const SampleSpec* specs, Teams teams,
                                                          Rows scratch, SortKey* lists, Sample* samples) {
  await_earlier_kernels();
  const SampleSpec spec = specs[blockIdx.y];
  const float* logits = all_logits.row(blockIdx.y);
  const int count = all_logits.width;
  const Team whole(teams);
  Share share{whole, whole.start_of(blockIdx.x, count), whole.start_of(blockIdx.x + 1, count)};
  Sample& result = samples[blockIdx.y];
  const bool reports = blockIdx.x == 0 && threadIdx.x == 0;

  // Any value that is not finite ranks first.
  const SortKey best =
      share.reduce<SortKey>(Max{}, [&](int i) { return sort_key(isfinite(logits[i]) ? logits[i] : INFINITY, i); });
  const float peak = value_of(best);
  if (!isfinite(peak)) {
    if (reports) result.chosen = {-1, 0};
    return;
  }
  SortKey* own_lists = lists + blockIdx.y * teams.size * kMaxTopLogprobs;
  for_highest(
      spec.top_count, share.begin, share.end, [&](int i) { return sort_key(logits[i], i); },
      [&](int place, SortKey key) { own_lists[blockIdx.x * spec.top_count + place] = key; });
  const float log_total = logf(share.reduce<float>(Sum{}, [&](int i) { return __expf(logits[i] - peak); }));
  const auto scored = [&](int token) { return TokenLogprob{token, token < 0 ? 0 : logits[token] - peak - log_total}; };

  const int token =
      spec.given_token >= 0 ? spec.given_token : draw(share, logits, count, best, spec, scratch.row(blockIdx.y));
  if (reports) result.chosen = scored(token);
  if (blockIdx.x > 0) return;
  for_highest(
      spec.top_count, 0, teams.size * spec.top_count, [&](int i) { return own_lists[i]; },
      [&](int place, SortKey key) { result.top[place] = {index_of(key), value_of(key) - peak - log_total}; });
}

}  // namespace

void sample(Queue queue, Rows logits, const SampleSpec* specs, Sample* samples) {
  const Copy from_host{queue.take<SampleSpec>(logits.count), specs, sizeof(SampleSpec) * logits.count};
  copy_words(queue, &from_host, 1);
  specs = static_cast<SampleSpec*>(from_host.destination);
  const Teams teams = Teams::take(queue, logits.count, logits.width);
  const Rows scratch = queue.take_rows(logits.count, logits.width);
  auto* lists = queue.take<SortKey>(static_cast<size_t>(logits.count) * teams.size * kMaxTopLogprobs);
  launch("sampling", sample_kernel, queue, dim3(teams.size, logits.count), kThreads, 0, logits, specs, teams, scratch,
         lists, samples);
}

}  // namespace tandem::cuda
