#include "engine/memory_report.h"

#include <algorithm>

#include "base/log.h"
#include "experts/disk_reader.h"

namespace tandem {
namespace {

std::optional<std::string> lowered_prefix_cache(const EngineOptions& options, const MemoryPlan& total) {
  const int span_pages = pages_per_span(total.prefixes.recurrent);
  const std::optional<size_t> spans = spans_by_ratio(options, total.usual_pages, span_pages);
  const size_t bytes = options.prefix_ram_bytes.value_or(0);
  if (spans.value_or(bytes) == 0) return std::nullopt;
  const std::string flag = spans ? fmt::format("--hicache-ratio {}", *options.prefix_ram_ratio)
                                 : fmt::format("--hicache-size {}", static_cast<double>(bytes) / 1e9);
  if (!options.prefix_cache || options.deterministic) {
    return fmt::format("{} is lowered to 0, as no prefix is reused with {}", flag,
                       options.prefix_cache ? "--enable-deterministic-inference" : "--disable-radix-cache");
  }
  if (spans && *spans * span_pages > static_cast<size_t>(total.prefixes.ram_pages)) {
    return fmt::format("{} is lowered to {:.2f}, as the model leaves RAM for only {}", flag,
                       static_cast<double>(total.prefixes.ram_pages) / total.usual_pages,
                       log::bytes(total.prefixes.bytes));
  }
  if (!spans && total.prefixes.bytes < bytes - bytes / 10) {
    return fmt::format("{} is lowered to {}, which holds whole blocks of {} tokens", flag,
                       log::bytes(total.prefixes.bytes), span_pages * kPageTokens);
  }
  return std::nullopt;
}

}  // namespace

std::vector<std::string> lowered_limits(const EngineOptions& options, const MemoryPlan& total, int step_tokens) {
  std::vector<std::string> lines;
  const auto note = [&](std::string_view flag, std::optional<int> asked, int given, std::string_view why) {
    if (asked > given) lines.push_back(fmt::format("{} {} is lowered to {}, {}", flag, *asked, given, why));
  };
  note("--context-length", options.context_length, total.context_length,
       "as one request can hold no more than --max-total-tokens");
  note("--max-total-tokens", options.max_total_tokens, total.pages * kPageTokens,
       fmt::format("which holds {} request(s) at the context length of {}", total.slots, total.context_length));
  note("--max-running-requests", options.max_running_requests, total.slots, "the most that Tandem runs at once");
  note("--chunked-prefill-size", options.step_tokens, step_tokens, "the largest step that Tandem has room for");
  if (auto line = lowered_prefix_cache(options, total)) lines.push_back(*std::move(line));
  return lines;
}

std::vector<MemoryItem> itemize_memory(std::span<const MemoryNeeds> needs, std::span<const MemoryPlan> plans,
                                       bool on_gpu) {
  MemoryItem dense{"dense_weights"};
  MemoryItem experts{"experts"};
  MemoryItem state{"attention_state"};
  MemoryItem activations{"activations"};
  MemoryItem prefixes{"prefix_cache"};
  MemoryItem reserve{"reserve"};
  const auto device = on_gpu ? &MemoryItem::gpu : &MemoryItem::ram;
  for (size_t rank = 0; rank < plans.size(); ++rank) {
    const MemoryNeeds& need = needs[rank];
    const MemoryPlan& plan = plans[rank];
    dense.*device += need.dense_weights;
    experts.ram += plan.ram_expert_bytes;
    experts.gpu += plan.gpu_expert_bytes;
    state.*device += need.page * plan.own_pages() + need.slot * plan.slots;
    activations.*device += need.activations + (on_gpu && plan.has_experts_off_gpu() ? need.staging : 0);
    activations.ram += need.host_buffers;
    if (plan.disk_slots > 0)
      activations.ram += plan.disk_slots * std::ranges::max(need.experts) + DiskReader::buffer_bytes();
    prefixes.ram += plan.prefixes.bytes;
    reserve.ram += kRamHeadroom;
    reserve.gpu += on_gpu ? kGpuHeadroom : 0;
  }
  return {dense, experts, state, activations, prefixes, reserve};
}

}  // namespace tandem
