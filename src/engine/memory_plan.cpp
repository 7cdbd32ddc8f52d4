#include "engine/memory_plan.h"

#include <algorithm>
#include <numeric>

#include "backend/views.h"
#include "base/error.h"
#include "base/log.h"
#include "experts/disk_reader.h"

namespace tandem {
namespace {

constexpr size_t kRamShareLeftFree = 10;  // a tenth
constexpr int kDefaultSlots = 32;
constexpr int kMaxSlots = 256;
constexpr int kLeastContext = 4096;   // that counts as fitting, when none was asked for
constexpr int kLongContext = 262144;  // beyond it, no expert leaves the GPU for the sake of the context
constexpr size_t kDefaultPrefixBytes = 8'000'000'000;
constexpr size_t kDefaultSpansPerPage = 4;

size_t less_or_zero(size_t amount, size_t taken) { return amount - std::min(amount, taken); }

size_t pages_for(size_t tokens) { return ceil_div<size_t>(tokens, kPageTokens); }

// Slots of recurrent state are large, and take their room from experts. Unless more are asked for, they get a
// twentieth.
int count_slots(const EngineOptions& options, size_t slot_bytes, const MemoryOnHand& on_hand) {
  constexpr size_t kLeastRoom = size_t{1} << 30;
  constexpr size_t kLeastSlots = 4;
  if (options.max_running_requests) return std::min(*options.max_running_requests, kMaxSlots);
  const size_t room = std::max(kLeastRoom, (on_hand.gpu_free ? on_hand.gpu_total : on_hand.ram) / 20);
  return static_cast<int>(std::clamp<size_t>(room / std::max<size_t>(slot_bytes, 1), kLeastSlots, kDefaultSlots));
}

class Planner {
 public:
  Planner(const EngineOptions& options, const MemoryNeeds& needs, const MemoryOnHand& on_hand, size_t ranks)
      : options_(options),
        ranks_(ranks),
        needs_(needs),
        on_hand_(on_hand),
        context_(options.context_length.value_or(needs.max_positions)),
        slots_(count_slots(options, needs.slot, on_hand)),
        least_tokens_(
            options.max_total_tokens.value_or(options.context_length.value_or(std::min(context_, kLeastContext)))),
        fixed_(needs.dense_weights + needs.slot * slots_),
        ram_(less_or_zero(on_hand.ram, kRamHeadroom + needs.host_buffers)),
        experts_before_(needs.experts.size() + 1) {
    std::partial_sum(needs.experts.begin(), needs.experts.end(), experts_before_.begin() + 1);
    if (context_ > needs.max_positions) {
      fail("--context-length {} is more than the model's {} positions; lower it", context_, needs.max_positions);
    }
  }

  [[nodiscard]] MemoryPlan plan() const { return on_hand_.gpu_free ? on_gpu() : on_cpu(); }

 private:
  // What the experts get. Pages get `room_for_pages`, and may borrow the cache's.
  struct Shares {
    int gpu_only = 0;
    int cache_slots = 0;
    size_t room_for_pages = 0;
    std::optional<size_t> ram;  // for experts, if the rest are to stay on disk
  };

  [[nodiscard]] MemoryPlan on_cpu() const {
    const size_t fixed = fixed_ + needs_.activations;
    const size_t least = fixed + state_bytes(least_tokens_);
    if (least + all_experts() <= ram_ && !options_.ram_experts_ratio) {
      // Pages take RAM only when they are first used, and other programs may want some by then.
      return finish({.room_for_pages = std::max(state_bytes(least_tokens_), (ram_ - fixed - all_experts()) / 2)});
    }
    if (const size_t needed = least + (has_files() ? std::min(disk_buffers(), all_experts()) : all_experts());
        needed > ram_) {
      fail("the model needs {} of RAM ({} for attention state), but {} is available; {}", log::bytes(needed),
           log::bytes(needs_.slot * slots_ + state_bytes(least_tokens_)), log::bytes(ram_),
           "add RAM or a GPU, or lower --context-length, --max-total-tokens or --max-running-requests");
    }
    const size_t left = less_or_zero(ram_, fixed + disk_buffers());
    const size_t pages = std::max(state_bytes(least_tokens_), std::min(assured_state(), left / 4));
    return finish({.room_for_pages = pages, .ram = ram_beside_disk(less_or_zero(left, pages))});
  }

  [[nodiscard]] MemoryPlan on_gpu() const {
    // With every expert on the GPU, nothing is staged.
    const int count = static_cast<int>(needs_.experts.size());
    const size_t whole_budget = gpu_budget(0);
    if (experts_asked_for().value_or(count) == count && fixed_ + assured_state() + all_experts() <= whole_budget)
      return finish({.gpu_only = count, .room_for_pages = whole_budget - fixed_ - all_experts()});
    return with_experts_off_gpu(gpu_budget(needs_.staging));
  }

  [[nodiscard]] size_t gpu_budget(size_t staging) const {
    size_t budget = less_or_zero(*on_hand_.gpu_free, kGpuHeadroom + needs_.activations + staging);
    if (options_.gpu_memory_fraction) {
      budget = std::min(budget,
                        static_cast<size_t>(*options_.gpu_memory_fraction * static_cast<double>(on_hand_.gpu_total)));
    }
    return budget;
  }

  [[nodiscard]] MemoryPlan with_experts_off_gpu(size_t budget) const {
    const size_t least = fixed_ + state_bytes(least_tokens_);
    if (least > budget) {
      fail("the dense weights ({}) and attention state need {} of GPU memory, but {} is available; {}",
           log::bytes(needs_.dense_weights), log::bytes(least), log::bytes(budget),
           "raise --mem-fraction-static, or lower --context-length, --max-total-tokens or --max-running-requests");
    }
    const size_t room = budget - fixed_;
    const int most = experts_within(budget - least);
    const int fewest = experts_beyond(ram_);
    const std::optional<int> asked = experts_asked_for();
    const int beside_context = experts_within(less_or_zero(room, assured_state()));
    const bool uses_disk = has_files() && (fewest > (asked ? std::min(*asked, most) : beside_context) ||
                                           options_.ram_experts_ratio.has_value());
    if (uses_disk) {
      require_disk_buffers();
    } else {
      require_ram(fewest, most, budget - least);
    }

    const size_t own_state = lends_cache() ? std::min(assured_state(), state_bytes(kLeastContext)) : assured_state();
    const int experts = asked ? std::min(*asked, most)
                              : std::max(experts_within(less_or_zero(room, own_state)), uses_disk ? 0 : fewest);
    // The cache always gets some of them: it lends its room to the context, and through it the others follow the picks.
    const size_t for_context =
        std::max(assured_state(), std::min(state_bytes(std::min(context_, kLongContext)), room / 3));
    const int most_gpu_only = std::min(experts - experts / 8, experts_within(less_or_zero(room, for_context)));
    // Experts in RAM are pinned, so the system cannot take any of that back. Where it can, the plan leaves it room.
    const int gpu_only =
        uses_disk ? most_gpu_only
                  : std::max(fewest, std::min(most_gpu_only, experts_beyond(ram_ - ram_ / kRamShareLeftFree)));
    const size_t cache_bytes = experts_before_[experts] - experts_before_[gpu_only];
    const int cache_slots = cache_bytes > 0 ? static_cast<int>(cache_bytes / largest_expert()) : 0;
    MemoryPlan plan = finish({gpu_only, cache_slots, room - experts_before_[gpu_only] - cache_slots * largest_expert(),
                              uses_disk ? std::optional(ram_beside_disk(ram_ - disk_buffers())) : std::nullopt});
    plan.experts_turned_away = asked.value_or(experts) - experts;
    const int uncached = static_cast<int>(needs_.experts.size()) - gpu_only - cache_slots - plan.disk_experts;
    if (!asked && lends_cache()) plan.spare_slots = std::clamp(uncached, 0, needs_.spare_slots);
    return plan;
  }

  void require_ram(int fewest, int most, size_t gpu_bytes) const {
    if (fewest > most) {
      fail("the experts need {}, but {} of RAM and {} of GPU memory are available for them; add RAM",
           log::bytes(all_experts()), log::bytes(ram_), log::bytes(gpu_bytes));
    }
    if (const std::optional<int> asked = experts_asked_for(); asked && *asked < fewest) {
      fail("the experts left to the CPU need {} of RAM, but {} is available; set --kt-num-gpu-experts {} or more",
           log::bytes(all_experts() - experts_before_[*asked]), log::bytes(ram_),
           ceil_div(fewest, needs_.expert_layers));
    }
  }

  void require_disk_buffers() const {
    if (disk_buffers() <= ram_) return;
    fail("reading experts from disk needs {} of RAM, but {} is available; add RAM", log::bytes(disk_buffers()),
         log::bytes(ram_));
  }

  [[nodiscard]] bool has_files() const { return !options_.dummy_weights && !needs_.experts.empty(); }
  // Enough for a prompt to read ahead through a layer's attention.
  [[nodiscard]] int disk_slots() const {
    const size_t wanted_bytes = std::min(size_t{1} << 30, ram_ / 32);
    return static_cast<int>(std::clamp<size_t>(wanted_bytes / std::max<size_t>(largest_expert(), 1), 4, 64));
  }
  [[nodiscard]] size_t disk_buffers() const { return disk_slots() * largest_expert() + DiskReader::buffer_bytes(); }
  // Every byte spares reads, so less is left to the system and the prefix cache than where all experts fit.
  [[nodiscard]] size_t ram_beside_disk(size_t ram) const {
    const auto most = static_cast<size_t>(options_.ram_experts_ratio.value_or(1) * static_cast<double>(all_experts()));
    ram = less_or_zero(ram, options_.prefix_cache ? options_.prefix_ram_bytes.value_or(0) / ranks_ : 0);
    return std::min(ram - ram / (2 * kRamShareLeftFree), most);
  }

  // What a cache holds changes the rounding, so a deterministic server's stays as it is.
  [[nodiscard]] bool lends_cache() const { return !options_.deterministic; }
  [[nodiscard]] size_t assured_state() const {
    const bool sized = options_.max_total_tokens || options_.context_length;
    return state_bytes(sized ? least_tokens_ : std::min(context_, kAgentContext));
  }
  // How many must be on the GPU only for the rest to fit.
  [[nodiscard]] int experts_beyond(size_t ram) const {
    return static_cast<int>(std::ranges::lower_bound(experts_before_, less_or_zero(all_experts(), ram)) -
                            experts_before_.begin());
  }
  [[nodiscard]] size_t largest_expert() const { return needs_.experts.empty() ? 0 : std::ranges::max(needs_.experts); }
  [[nodiscard]] size_t all_experts() const { return experts_before_.back(); }
  [[nodiscard]] size_t state_bytes(int tokens) const { return pages_for(tokens) * needs_.page; }
  [[nodiscard]] int experts_within(size_t bytes) const {
    return static_cast<int>(std::ranges::upper_bound(experts_before_, bytes) - experts_before_.begin()) - 1;
  }

  [[nodiscard]] std::optional<int> experts_asked_for() const {
    const auto count = static_cast<int64_t>(needs_.experts.size());
    if (options_.gpu_experts_ratio) return static_cast<int>(*options_.gpu_experts_ratio * static_cast<double>(count));
    if (!options_.gpu_experts_per_layer) return std::nullopt;
    return static_cast<int>(std::min(count, int64_t{*options_.gpu_experts_per_layer} * needs_.expert_layers));
  }

  // Where a prompt is cut changes its rounding, so a deterministic server reuses nothing.
  [[nodiscard]] PrefixPlan plan_prefixes(size_t spare_ram, size_t pages) const {
    if (!options_.prefix_cache || options_.deterministic) return {};
    const auto asked = options_.prefix_ram_bytes ? std::optional(*options_.prefix_ram_bytes / ranks_) : std::nullopt;
    if (asked && *asked > spare_ram) {
      fail("--hicache-size asks for {} of RAM, but the model leaves {}; lower it", log::bytes(*asked),
           log::bytes(spare_ram));
    }
    const int span_pages = pages_per_span(needs_.recurrent);
    const size_t span_bytes = std::max<size_t>(span_pages * needs_.page + needs_.snapshot, 1);
    size_t budget = asked.value_or(
        std::min({kDefaultPrefixBytes / ranks_, spare_ram / 2, pages * kDefaultSpansPerPage * span_bytes}));
    // The user cannot know how many bytes a ratio comes to, so one that is too large is lowered rather than refused.
    if (const std::optional<size_t> wanted = spans_by_ratio(options_, pages, span_pages))
      budget = std::min(*wanted, (spare_ram - spare_ram / kRamShareLeftFree) / span_bytes) * span_bytes;
    const int spans = static_cast<int>(std::min<size_t>(budget / span_bytes, INT32_MAX / kPageTokens / span_pages));
    return {.enabled = needs_.snapshot == 0 || spans > 0,
            .ram_pages = spans * span_pages,
            .snapshots = needs_.snapshot > 0 ? spans : 0,
            .bytes = spans * span_bytes,
            .recurrent = needs_.recurrent};
  }

  [[nodiscard]] MemoryPlan finish(const Shares& shares) const {
    const size_t cache_bytes = shares.cache_slots * largest_expert();
    size_t wanted = std::min<size_t>(pages_for(context_) * slots_, INT32_MAX / kPageTokens);
    if (options_.max_total_tokens) wanted = std::min(wanted, pages_for(*options_.max_total_tokens));
    const auto pages_in = [&](size_t bytes) {
      return needs_.page > 0 ? std::min(wanted, bytes / needs_.page) : wanted;
    };
    const size_t own_pages = pages_in(shares.room_for_pages);
    const size_t pages = lends_cache() ? pages_in(shares.room_for_pages + cache_bytes) : own_pages;
    const size_t usual_pages = std::clamp(pages_in(assured_state()), own_pages, pages);
    const int pool_tokens = std::min<int>(pages * kPageTokens, options_.max_total_tokens.value_or(INT32_MAX));

    const size_t gpu_only_bytes = experts_before_[shares.gpu_only];
    const int resident = experts_within(gpu_only_bytes + shares.ram.value_or(all_experts()));
    const int disk_experts = static_cast<int>(needs_.experts.size()) - resident;
    const size_t ram_experts = experts_before_[resident] - gpu_only_bytes;
    const size_t other_ram = (on_hand_.gpu_free ? 0 : fixed_ + needs_.activations + pages * needs_.page) +
                             (disk_experts > 0 ? disk_buffers() : 0);
    const PrefixPlan prefixes = plan_prefixes(less_or_zero(ram_, ram_experts + other_ram), usual_pages);
    return {.gpu_only_experts = shares.gpu_only,
            .cache_slots = shares.cache_slots,
            .gpu_expert_bytes = gpu_only_bytes + cache_bytes,
            .ram_expert_bytes = ram_experts,
            .ram_bytes = ram_experts + needs_.host_buffers + other_ram + prefixes.bytes + kRamHeadroom,
            .disk_experts = disk_experts,
            .disk_expert_bytes = all_experts() - experts_before_[resident],
            .disk_slots = disk_experts > 0 ? disk_slots() : 0,
            .slots = slots_,
            .pages = static_cast<int>(pages),
            .borrowed_pages = static_cast<int>(pages - own_pages),
            .usual_pages = static_cast<int>(usual_pages),
            .context_length = std::min(context_, pool_tokens),
            .prefixes = prefixes};
  }

  const EngineOptions& options_;
  size_t ranks_;
  const MemoryNeeds& needs_;
  const MemoryOnHand& on_hand_;
  int context_;
  int slots_;
  int least_tokens_;
  size_t fixed_;
  size_t ram_;
  std::vector<size_t> experts_before_;  // the bytes of the first i experts
};

size_t ram_before_pages(const MemoryNeeds& needs, bool on_gpu) {
  return std::reduce(needs.experts.begin(), needs.experts.end(), kRamHeadroom + needs.host_buffers) +
         (on_gpu ? 0 : needs.dense_weights + needs.activations);
}

// Each gets what it needs and an equal part of the rest, or all get the same share of what they need.
std::vector<size_t> divide_ram(std::span<const MemoryNeeds> needs, const MemoryOnHand& on_hand) {
  std::vector<size_t> shares(needs.size());
  std::ranges::transform(needs, shares.begin(),
                         [&](const MemoryNeeds& own) { return ram_before_pages(own, on_hand.gpu_free.has_value()); });
  const size_t needed = std::reduce(shares.begin(), shares.end());
  for (size_t& share : shares) {
    share = needed <= on_hand.ram ? share + (on_hand.ram - needed) / needs.size()
                                  : static_cast<size_t>(1.0L * share * on_hand.ram / needed);
  }
  return shares;
}

// One scheduler hands out pages, slots and snapshots for all ranks.
void level(std::vector<MemoryPlan>& plans, std::span<const MemoryNeeds> needs, bool on_gpu) {
  MemoryPlan least = plans.front();
  for (const MemoryPlan& plan : plans) {
    least.pages = std::min(least.pages, plan.pages);
    least.usual_pages = std::min(least.usual_pages, plan.usual_pages);
    least.context_length = std::min(least.context_length, plan.context_length);
    least.slots = std::min(least.slots, plan.slots);
    least.prefixes.enabled &= plan.prefixes.enabled;
    least.prefixes.ram_pages = std::min(least.prefixes.ram_pages, plan.prefixes.ram_pages);
    least.prefixes.snapshots = std::min(least.prefixes.snapshots, plan.prefixes.snapshots);
  }
  for (size_t rank = 0; rank < plans.size(); ++rank) {
    MemoryPlan& plan = plans[rank];
    const MemoryNeeds& own = needs[rank];
    least.prefixes.bytes = least.prefixes.ram_pages * own.page + least.prefixes.snapshots * own.snapshot;
    plan.ram_bytes -= plan.prefixes.bytes - least.prefixes.bytes;
    if (!on_gpu) plan.ram_bytes -= (plan.pages - least.pages) * own.page + (plan.slots - least.slots) * own.slot;
    plan.slots = least.slots;
    plan.borrowed_pages = std::max(least.pages - plan.own_pages(), 0);
    plan.pages = least.pages;
    plan.usual_pages = least.usual_pages;
    plan.context_length = least.context_length;
    plan.prefixes = least.prefixes;
  }
}

}  // namespace

std::optional<size_t> spans_by_ratio(const EngineOptions& options, size_t pages, int span_pages) {
  if (!options.prefix_ram_ratio || options.prefix_ram_bytes.value_or(0) > 0) return std::nullopt;
  return static_cast<size_t>(*options.prefix_ram_ratio * static_cast<double>(pages)) / span_pages;
}

MemoryPlan plan_memory(const EngineOptions& options, const MemoryNeeds& needs, const MemoryOnHand& on_hand) {
  return Planner(options, needs, on_hand, 1).plan();
}

std::vector<MemoryPlan> plan_ranks(const EngineOptions& options, std::span<const MemoryNeeds> needs,
                                   std::span<const MemoryOnHand> on_hand) {
  if (needs.size() == 1) return {plan_memory(options, needs[0], on_hand[0])};
  const std::vector<size_t> ram = divide_ram(needs, on_hand[0]);
  std::vector<MemoryPlan> plans;
  for (size_t rank = 0; rank < needs.size(); ++rank) {
    try {
      const MemoryOnHand own{ram[rank], on_hand[rank].gpu_free, on_hand[rank].gpu_total};
      plans.push_back(Planner(options, needs[rank], own, needs.size()).plan());
    } catch (const Error& error) {
      fail("for rank {} of {} and its share of the RAM, {}", rank, needs.size(), error.what());
    }
  }
  level(plans, needs, on_hand[0].gpu_free.has_value());
  return plans;
}

MemoryPlan total_of(std::span<const MemoryPlan> plans) {
  MemoryPlan total = plans.front();
  for (const MemoryPlan& plan : plans.subspan(1)) {
    total.gpu_expert_bytes += plan.gpu_expert_bytes;
    total.ram_expert_bytes += plan.ram_expert_bytes;
    total.ram_bytes += plan.ram_bytes;
    total.disk_expert_bytes += plan.disk_expert_bytes;
    total.borrowed_pages = std::max(total.borrowed_pages, plan.borrowed_pages);
    total.prefixes.bytes += plan.prefixes.bytes;
  }
  return total;
}

}  // namespace tandem
