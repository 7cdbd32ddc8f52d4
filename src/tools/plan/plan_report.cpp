#include "tools/plan/plan_report.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/printable.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kJsonVersion = 1;
constexpr std::array kSourceNames{"measured", "given", "assumed"};
constexpr std::array kKindNames{"flags", "weights", "hardware"};

const ExpertStore& experts_of(const PlanReport& report) {
  return report.forecaster.model().by_rank().front().parts->experts;
}

size_t ranks_of(const PlanReport& report) { return report.forecaster.model().by_rank().size(); }

std::string dense_formats(const PlanReport& report) {
  std::set<Format> formats;
  for (const Matrix& matrix : report.forecaster.model().by_rank().front().parts->weights.matrices())
    formats.insert(matrix.format);
  return names_of(formats);
}

MemoryItem total_memory(const Forecast& forecast) {
  MemoryItem total{"total"};
  for (const MemoryItem& item : forecast.memory) {
    total.ram += item.ram;
    total.gpu += item.gpu;
  }
  return total;
}

double prefill_speed(const PrefillSpeed& prefill) { return prefill.tokens / prefill.seconds; }

std::string rounded(double speed) { return fmt::format("{:.{}f}", speed, speed < 100 ? 1 : 0); }

std::string rate(const Figure& figure) {
  return fmt::format("{:.0f} GB/s ({})", figure.value / 1e9, kSourceNames[figure.source]);
}

std::string machine_text(const PlanReport& report) {
  const MachineFigures& machine = report.machine;
  std::string text =
      fmt::format("Machine\n  CPU: {} kernels; workers: {}\n  RAM: {} free ({}), read at {}\n", machine.cpu_kernels,
                  describe(report.forecaster.workers()), log::bytes(static_cast<size_t>(machine.ram.value)),
                  kSourceNames[machine.ram.source], rate(machine.ram_read));
  if (machine.ram.source == Figure::kGiven)
    text +=
        "       --ram counts as free. What is installed is usually 4 to 8 GiB more; `free -g` shows what is "
        "available\n";
  if (report.forecast.plan.disk_expert_bytes > 0) text += fmt::format("  Disk: read at {}\n", rate(machine.disk_read));
  if (const std::optional<GpuFigures>& gpu = machine.gpu) {
    text += fmt::format("  GPU: {} x {}\n       each with {} free, read at {}; PCIe {}; {:.0f} TFLOP/s ({})\n",
                        ranks_of(report), gpu->description, log::bytes(gpu->free_bytes.front()), rate(gpu->read),
                        rate(gpu->upload), gpu->operations.value / 1e12, kSourceNames[gpu->operations.source]);
  }
  return text;
}

std::string memory_text(const PlanReport& report) {
  const MemoryPlan& plan = report.forecast.plan;
  const bool gpu = report.machine.gpu.has_value();
  const auto cell = [](size_t bytes) { return fmt::format("{:>12}", bytes > 0 ? log::bytes(bytes) : "-"); };
  std::string text = fmt::format("{:<20}{:>12}{}\n", "Memory", "RAM", gpu ? "         GPU" : "");
  std::vector<MemoryItem> items = report.forecast.memory;
  items.push_back(total_memory(report.forecast));
  for (const MemoryItem& item : items) {
    std::string name = item.name;
    std::ranges::replace(name, '_', ' ');
    text += fmt::format("  {:<18}{}{}\n", name, cell(item.ram), gpu ? cell(item.gpu) : "");
  }
  if (const size_t experts = experts_of(report).gpu_order().size(); gpu && experts > 0) {
    text += fmt::format("  {} of {} experts are on the GPU, {} of them as a cache of those in RAM.\n",
                        plan.gpu_only_experts + plan.cache_slots, experts, plan.cache_slots);
  }
  if (plan.spare_slots > 0)
    text += fmt::format("  Between long prompts, {} more are cached in the activations.\n", plan.spare_slots);
  if (plan.borrowed_pages > 0) {
    text += fmt::format("  Beyond {} tokens, attention state takes its room from that cache.\n",
                        plan.own_pages() * kPageTokens);
  }
  if (plan.disk_expert_bytes > 0)
    text += fmt::format("  {}.\n", describe_disk_tier(report.forecaster.model(), plan, report.machine.disk_read.value));
  if (const BytesByNode& nodes = report.forecast.expert_ram_by_node; nodes.size() > 1)
    text += fmt::format("  Experts by NUMA node: {}.\n", describe(nodes));
  return text + fmt::format("  A request may hold {} tokens, and up to {} requests share {}.\n", plan.context_length,
                            plan.slots, plan.pages * kPageTokens);
}

std::string speed_text(const PlanReport& report) {
  const Forecast& forecast = report.forecast;
  const DecodeSpeed& uniform = forecast.uniform_decode;
  std::string text = "Expected speed, for one request\n";
  if (forecast.decode.hit_share > uniform.hit_share) {
    text += fmt::format(
        "  Decode: {} tokens/s if the cache hits {:.0f}%, as is usual on text; {} at worst, as in `tandem bench`\n",
        rounded(forecast.decode.tokens_per_second), 100 * forecast.decode.hit_share,
        rounded(uniform.tokens_per_second));
  } else {
    text += fmt::format("  Decode: {} tokens/s\n", rounded(uniform.tokens_per_second));
  }
  text += fmt::format("          A token takes {:.1f} ms {} and {:.1f} ms for the experts in RAM.\n",
                      1e3 * forecast.decode.device_seconds, report.machine.gpu ? "on the GPU" : "for the dense weights",
                      1e3 * forecast.decode.missed_seconds);
  if (forecast.decode.disk_seconds > 0)
    text += fmt::format("          It also waits {:.1f} ms for the disk.\n", 1e3 * forecast.decode.disk_seconds);
  for (const PrefillSpeed& prefill : forecast.prefills) {
    text += fmt::format("  Prefill of {} tokens: {} tokens/s, so {:.1f} s to the first token\n", prefill.tokens,
                        rounded(prefill_speed(prefill)), prefill.seconds);
  }
  text += fmt::format("  Decode after {} tokens: {} tokens/s\n", forecast.prefills.back().tokens,
                      rounded(forecast.late_decode.tokens_per_second));
  return text;
}

std::string changes_text(const PlanReport& report) {
  if (report.changes.empty()) return "No single change helps.\n";
  std::string text = report.forecast.refusal ? "What would make it fit\n" : "What would help most\n";
  if (!report.forecast.refusal && !report.forecast.suits_agents) text = "What would give it an agent's context\n";
  if (!report.forecast.refusal && report.changes.front().kind != Change::kFlags) text += "  No flag would help.\n";
  for (const Change& change : report.changes) {
    text +=
        fmt::format("  {}:\n    decode {} tokens/s, prefill {}, context {}\n", change.action,
                    rounded(change.forecast.decode.tokens_per_second),
                    rounded(prefill_speed(change.forecast.ordinary_prefill())), change.forecast.plan.context_length);
  }
  return text;
}

std::string variants_text(const PlanReport& report) {
  if (report.variants.empty()) return "";
  const auto name_of = [](const VariantPlan& variant) { return variant.model.substr(variant.model.find(':') + 1); };
  size_t width = 12;
  for (const VariantPlan& variant : report.variants) width = std::max(width, name_of(variant).size());
  std::string text = fmt::format("{:<{}}{:>10}{:>6}{:>9}{:>8}{:>9}\n", "GGUF models", width + 2, "Size", "Bits",
                                 "Context", "Decode", "Prefill");
  for (const VariantPlan& variant : report.variants) {
    const Forecast& forecast = variant.forecast;
    text += fmt::format("  {:<{}}{:>10}", name_of(variant), width, log::bytes(variant.bytes));
    if (variant.problem) {
      text += fmt::format("  cannot be served: {}\n", printable(*variant.problem));
    } else if (forecast.refusal) {
      text += fmt::format("{:>6.1f}  does not fit\n", variant.bits_per_weight);
    } else {
      text +=
          fmt::format("{:>6.1f}{:>9}{:>8}{:>9}{}\n", variant.bits_per_weight, forecast.plan.context_length,
                      rounded(forecast.decode.tokens_per_second), rounded(prefill_speed(forecast.ordinary_prefill())),
                      forecast.plan.disk_expert_bytes > 0 ? "  partly on disk" : "");
    }
  }
  return text +
         fmt::format("  Speeds are in tokens/s. {} is --model {}\n\n",
                     report.forecast.suits_agents ? "The best here" : "None fits with an agent's context. The smallest",
                     report.model);
}

Json figure_json(const Figure& figure) { return {{"value", figure.value}, {"source", kSourceNames[figure.source]}}; }

Json machine_json(const PlanReport& report) {
  const MachineFigures& machine = report.machine;
  Json json{{"cpu_kernels", machine.cpu_kernels},
            {"workers", describe(report.forecaster.workers())},
            {"ram_bytes", figure_json(machine.ram)},
            {"ram_bytes_per_s", figure_json(machine.ram_read)},
            {"disk_bytes_per_s", figure_json(machine.disk_read)},
            {"gpu", nullptr}};
  if (const std::optional<GpuFigures>& gpu = machine.gpu) {
    json["gpu"] = {{"description", gpu->description},
                   {"bytes", figure_json(gpu->memory)},
                   {"bytes_per_s", figure_json(gpu->read)},
                   {"pcie_bytes_per_s", figure_json(gpu->upload)},
                   {"operations_per_s", figure_json(gpu->operations)}};
  }
  return json;
}

Json forecast_json(const Forecast& forecast) {
  if (forecast.refusal) return {{"refusal", *forecast.refusal}};
  Json memory = Json::object();
  for (const MemoryItem& item : forecast.memory) memory[item.name] = {{"ram_bytes", item.ram}, {"gpu_bytes", item.gpu}};
  Json nodes = Json::object();
  for (const auto& [node, bytes] : forecast.expert_ram_by_node) nodes[std::to_string(node)] = bytes;
  Json prefills = Json::array();
  for (const PrefillSpeed& prefill : forecast.prefills)
    prefills.push_back(
        {{"prompt_tokens", prefill.tokens}, {"tokens_per_s", prefill_speed(prefill)}, {"seconds", prefill.seconds}});
  const MemoryPlan& plan = forecast.plan;
  return {{"ram_bytes", total_memory(forecast).ram},
          {"gpu_bytes", total_memory(forecast).gpu},
          {"memory", memory},
          {"expert_ram_bytes_by_node", nodes},
          {"gpu_experts", plan.gpu_only_experts + plan.cache_slots},
          {"disk_expert_bytes", plan.disk_expert_bytes},
          {"context_length", plan.context_length},
          {"max_total_tokens", plan.pages * kPageTokens},
          {"max_running_requests", plan.slots},
          {"chunked_prefill_size", forecast.step_tokens},
          {"decode_tokens_per_s", forecast.decode.tokens_per_second},
          {"uniform_decode_tokens_per_s", forecast.uniform_decode.tokens_per_second},
          {"long_decode_tokens_per_s", forecast.late_decode.tokens_per_second},
          {"hit_share", forecast.decode.hit_share},
          {"prefill", prefills}};
}

}  // namespace

std::string plan_as_text(const PlanReport& report) {
  const DeclaredModel& model = report.forecaster.model();
  std::string text = variants_text(report) +
                     fmt::format("{} {}.\n", printable(report.model),
                                 report.forecast.refusal ? "does not fit: " + *report.forecast.refusal
                                 : report.forecast.plan.disk_expert_bytes > 0 ? "fits, with some experts left on disk"
                                                                              : "fits");
  text += fmt::format("\nModel\n  {}, {} layers; dense weights as {}\n", printable(architecture_of(model.config())),
                      model.layers(), dense_formats(report));
  if (const size_t bytes = report.forecaster.expert_bytes(); bytes > 0)
    text += fmt::format("  {} of experts, as {}\n", log::bytes(bytes), names_of(experts_of(report).formats()));
  if (const auto bytes = static_cast<uint64_t>(model.table_bytes()); bytes > 0)
    text += fmt::format("  {} of n-gram tables, which stay in their files and need an SSD\n", log::bytes(bytes));
  text += fmt::format("  {}. The speeds below are without drafts.\n", printable(model.describe_drafts()));
  text += "\n" + machine_text(report);
  if (!report.forecast.refusal) text += "\n" + memory_text(report) + "\n" + speed_text(report);
  text += "\n" + changes_text(report);
  if (!report.notes.empty()) text += "\nNotes\n";
  for (const std::string& note : report.notes) text += fmt::format("  {}.\n", printable(note));
  return text;
}

std::string plan_as_json(const PlanReport& report) {
  Json json{{"version", kJsonVersion},
            {"model", report.model},
            {"architecture", architecture_of(report.forecaster.model().config())},
            {"fits", !report.forecast.refusal},
            {"expert_bytes", report.forecaster.expert_bytes()},
            {"expert_formats", names_of(experts_of(report).formats())},
            {"table_bytes", static_cast<uint64_t>(report.forecaster.model().table_bytes())},
            {"draft_head", report.forecaster.model().draft_head() != nullptr},
            {"ranks", ranks_of(report)},
            {"machine", machine_json(report)}};
  json.update(forecast_json(report.forecast));
  json["changes"] = Json::array();
  for (const Change& change : report.changes) {
    json["changes"].push_back(
        {{"kind", kKindNames[change.kind]}, {"action", change.action}, {"then", forecast_json(change.forecast)}});
  }
  for (const VariantPlan& variant : report.variants) {
    Json entry{
        {"model", variant.model}, {"bytes", variant.bytes}, {"fits", !variant.problem && !variant.forecast.refusal}};
    if (!variant.problem) entry["bits_per_weight"] = variant.bits_per_weight;
    entry.update(variant.problem ? Json{{"refusal", *variant.problem}} : forecast_json(variant.forecast));
    json["variants"].push_back(entry);
  }
  json["notes"] = report.notes;
  return json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace tandem
