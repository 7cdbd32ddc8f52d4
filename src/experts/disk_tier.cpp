#include "experts/disk_tier.h"

#include <algorithm>

namespace tandem {
namespace {

// With this many tokens for each expert, most will be needed, so reads need not wait for the router.
constexpr int kTokensToReadAhead = 16;
constexpr float kLeadInPicks = 0.5F;

}  // namespace

DiskTier::DiskTier(ExpertStore& store, ThreadPool& pool, Buffer memory, int slots, const ExpertCache* cache,
                   const Popularity* popularity)
    : store_(store), pool_(pool), cache_(cache), popularity_(popularity), reader_(store, std::move(memory), slots) {}

std::vector<ExpertId> DiskTier::likely_in(int layer) const {
  std::vector<ExpertId> likely;
  if (layer >= store_.model_layers()) return likely;
  const auto experts = static_cast<int>(store_.layer(layer).experts.size());
  if (tokens_ * store_.layer(layer).picks < kTokensToReadAhead * experts) return likely;
  for (ExpertId id{layer, 0}; id.expert < experts; ++id.expert) {
    if (store_.residence(id) == Residence::kDisk) likely.push_back(id);
  }
  return likely;
}

void DiskTier::begin_step(int tokens, int layer) {
  tokens_ = tokens;
  reader_.want({}, likely_in(layer));
}

void DiskTier::guess(int layer, std::span<const int> guesses) {
  std::vector<ExpertId> on_disk;
  for (const int expert : guesses) {
    if (store_.residence({layer, expert}) == Residence::kDisk) on_disk.push_back({layer, expert});
  }
  reader_.guess(std::move(on_disk));
}

void DiskTier::start(int layer, const std::vector<int>& counts) {
  layer_ = layer;
  counts_ = &counts;
  std::vector<ExpertId> picks;
  for (ExpertId id{layer, 0}; id.expert < std::ssize(counts); ++id.expert) {
    if (counts[id.expert] > 0 && store_.residence(id) == Residence::kDisk) picks.push_back(id);
  }
  reader_.want(std::move(picks), likely_in(layer + 1));
}

// A call costs a long step the encoding of all its rows.
void DiskTier::deliver(bool teaches, const std::function<void(const ExpertTable&)>& compute) {
  reader_.deliver(tokens_ <= kShortStepRows ? 1 : 4,
                  [&](std::span<const int> experts, std::span<const std::byte* const> packed) {
                    ExpertTable table = store_.ram_table(layer_);
                    slices_.assign(static_cast<size_t>(table.experts) * table.slice_count, {});
                    for (size_t index = 0; index < experts.size(); ++index)
                      store_.describe_copy({layer_, experts[index]}, packed[index], slices_.data());
                    table.slices = slices_.data();
                    compute(table);
                    for (size_t index = 0; teaches && popularity_ != nullptr && index < experts.size(); ++index)
                      offer_to_ram({layer_, experts[index]}, packed[index]);
                  });
}

// The GPU may still be fetching the layer's picks. What it fetches for a wrong guess is never used.
void DiskTier::offer_to_ram(ExpertId id, const std::byte* packed) {
  std::optional<ExpertId> victim;
  float lowest = popularity_->of(id.number()) - kLeadInPicks;
  for (ExpertId other{id.layer, store_.class_of(id.expert)}; other.expert < std::ssize(*counts_);
       other.expert += store_.classes()) {
    if (!store_.misses(other) || (*counts_)[other.expert] > 0 || (cache_ != nullptr && cache_->holds(other))) continue;
    if (const float score = popularity_->of(other.number()); score < lowest) {
      lowest = score;
      victim = other;
    }
  }
  if (victim) store_.replace_in_ram(*victim, id, packed, pool_);
}

}  // namespace tandem
