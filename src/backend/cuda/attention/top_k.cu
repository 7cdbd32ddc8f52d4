// The indexer's exact top-k.

#include "backend/cuda/attention/top_k.h"
#include "backend/cuda/radix_select.cuh"

namespace tandem::cuda {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kShortlist = 4 * kMostThreads;

struct One {
  __device__ uint32_t operator()(float) const { return 1; }
};

// Calls keep(place, index, value) for the values above the cut and for the first `cut.needed` at it, where `place`
// counts those before. Returns their number. A thread takes Run values at a time, and may read beyond `count` for that.
template <int Run, class Keep>
__device__ uint32_t compact(const float* values, int count, Cut cut, const Keep& keep) {
  uint32_t all_above = 0;
  uint32_t all_tied = 0;
  for (int start = 0; start < count; start += Run * blockDim.x) {
    const int first = start + Run * threadIdx.x;
    __align__(16) float own[Run];
    uint32_t above = 0;  // a bit for each
    uint32_t tied = 0;
#pragma unroll
    for (int i = 0; i < Run; i += 4)
      *reinterpret_cast<float4*>(own + i) =
          first < count ? *reinterpret_cast<const float4*>(values + first + i) : float4{};
#pragma unroll
    for (int i = 0; i < Run; ++i) {
      const uint32_t key = order_key(own[i]);
      above |= static_cast<uint32_t>(first + i < count && key > cut.key) << i;
      tied |= static_cast<uint32_t>(first + i < count && key == cut.key) << i;
    }
    uint32_t counts;  // two 16-bit sums in one scan
    const uint32_t before = block_prefix_sum(__popc(above) | __popc(tied) << 16, counts);
    uint32_t tied_before = all_tied + (before >> 16);
    uint32_t place = all_above + (before & 0xffff) + min(tied_before, cut.needed);
#pragma unroll
    for (int i = 0; i < Run; ++i) {
      if ((above >> i & 1) != 0 || ((tied >> i & 1) != 0 && tied_before++ < cut.needed))
        keep(place++, first + i, own[i]);
    }
    all_above += counts & 0xffff;
    all_tied += counts >> 16;
  }
  return all_above + min(all_tied, cut.needed);
}

// A team's blocks find the cut together. Each then learns how many of the others' scores come before its own.
__device__ void keep_best_as_team(Team team, const float* row, int entries, int keep, int32_t* selected) {
  const int begin = team.start_of(team.rank(), entries);
  const int count = team.start_of(team.rank() + 1, entries) - begin;
  const Cut cut = find_cut(team, row + begin, count, keep, One{});
  unsigned long long own = 0;  // those above the cut, and those at it in the high half
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    const uint32_t key = order_key(row[begin + i]);
    own += key > cut.key ? 1 : key == cut.key ? 1ULL << 32 : 0;
  }
  const unsigned long long of_block = team.gather(block_reduce(own, Sum{}));
  const unsigned long long before = warp_reduce(lane_index() < team.rank() ? of_block : 0, Sum{});
  const uint32_t tied = min(static_cast<uint32_t>(before >> 32), cut.needed);
  selected += static_cast<uint32_t>(before) + tied;
  compact<4>(row + begin, count, {cut.key, cut.needed - tied},
             [&](uint32_t place, int i, float /*score*/) { selected[place] = begin + i; });
}

// Grid y runs over tokens. A team, or a block alone, writes the indices of its `keep` best scores in ascending order.
// Of those that tie with the lowest, the earliest stay.
//
// A radix search reads its values four times, so a lone block first cuts a long row down to a shortlist. The row is
// dealt out to 4,096 groups, and the `keep`-th highest of their maxima cannot be above the lowest score that stays. Few
// more than `keep` scores reach it. If too many do, as when most are equal, the whole row is searched after all.
__global__ void __launch_bounds__(kMostThreads)
    keep_best_kernel(Step step, Ranking ranking, int first_token, Rows scores, Teams teams) {
  __shared__ __align__(16) float listed[kShortlist];
  __shared__ int32_t listed_entries[kShortlist];
  const int index = first_token + blockIdx.y;
  const int entries = ranking.count(step.tokens[index].position);
  await_earlier_kernels();
  if (entries <= ranking.keep) return;
  const float* row = scores.row(blockIdx.y);
  int32_t* selected = ranking.selected + static_cast<size_t>(index) * ranking.keep;
  if (teams.size > 1 && entries > 2 * kShortlist)
    return keep_best_as_team(Team(teams), row, entries, ranking.keep, selected);
  if (blockIdx.x > 0) return;
  Team alone;

  int shortlisted = 0;
  if (blockDim.x == kMostThreads && entries > 2 * kShortlist && ranking.keep <= kShortlist / 2) {
    float4 best{-INFINITY, -INFINITY, -INFINITY, -INFINITY};
#pragma unroll 8
    for (int i = threadIdx.x; i < entries / 4; i += kMostThreads) {
      const float4 x = reinterpret_cast<const float4*>(row)[i];
      best = {fmaxf(best.x, x.x), fmaxf(best.y, x.y), fmaxf(best.z, x.z), fmaxf(best.w, x.w)};
    }
    reinterpret_cast<float4*>(listed)[threadIdx.x] = best;
    const Cut bound{find_cut(alone, listed, kShortlist, ranking.keep, One{}).key, UINT32_MAX};
    shortlisted = compact<16>(row, entries, bound, [&](uint32_t place, int entry, float score) {
      if (place >= kShortlist) return;
      listed[place] = score;
      listed_entries[place] = entry;
    });
  }
  const bool has_list = shortlisted >= ranking.keep && shortlisted <= kShortlist;
  const float* candidates = has_list ? listed : row;
  const int count = has_list ? shortlisted : entries;
  compact<4>(candidates, count, find_cut(alone, candidates, count, ranking.keep, One{}),
             [&](uint32_t place, int i, float /*score*/) { selected[place] = has_list ? listed_entries[i] : i; });
}

}  // namespace

void keep_best(Queue queue, const Step& step, const Ranking& ranking, int first_token, Rows scores) {
  const Teams teams = Teams::take(queue, scores.count, scores.width);
  const bool many_short_rows = scores.count >= queue.multiprocessors && scores.width <= 2 * kShortlist;
  launch("selecting entries", keep_best_kernel, queue, dim3(teams.size, scores.count),
         many_short_rows ? 256 : kMostThreads, 0, step, ranking, first_token, scores, teams);
}

}  // namespace tandem::cuda
