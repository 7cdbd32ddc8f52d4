#include "tools/bench/report.h"

#include <nlohmann/json.hpp>

#include "base/log.h"

namespace tandem {
namespace {

constexpr int kJsonVersion = 1;

std::string describe(Instance& instance, bool gpu) {
  std::string text;
  for (Rank& rank : instance.ranks())
    text += (text.empty() ? "" : " + ") + (gpu ? rank.device() : rank.cpu()).description();
  return text;
}

struct Figures {
  double speed;  // tokens a second
  double floor_speed;
  double hit_share;                     // of expert bytes
  double pcie_share;                    // of the missed ones
  double cpu_rate;                      // bytes a second, while the CPU computes experts
  std::optional<double> right_guesses;  // their share, if any were made

  Figures(Instance& instance, const MachineRates& rates, const Usage& usage) : speed(usage.tokens / usage.seconds) {
    const auto ratio = [](double part, double whole) { return whole > 0 ? part / whole : 0; };
    const double all = usage.gpu_expert_bytes + usage.cpu_expert_bytes;
    const double missed = usage.traffic.missed_bytes;
    const Work work{usage.seconds, usage.steps, usage.tokens,    usage.draws,
                    all,           missed,      usage.attention, usage.traffic.disk_bytes};
    floor_speed = usage.tokens / Floor(instance.model()).seconds(rates, work);
    hit_share = ratio(all - missed, all);
    pcie_share = ratio(missed - usage.cpu_expert_bytes, missed);
    cpu_rate = ratio(usage.cpu_expert_bytes, usage.traffic.cpu_seconds);
    if (usage.traffic.guesses > 0) right_guesses = usage.traffic.right_guesses / usage.traffic.guesses;
  }
};

}  // namespace

void print_table(Instance& instance, const BenchReport& report) {
  const MachineRates& rates = report.rates;
  fmt::print("{}, {} weights; experts: {} on the GPU, {} in RAM, {} on disk\n", instance.info().architecture,
             report.dummy_weights ? "random" : "the checkpoint's", log::bytes(instance.plan().gpu_expert_bytes),
             log::bytes(instance.plan().ram_expert_bytes), log::bytes(instance.plan().disk_expert_bytes));
  fmt::print("Ready in {:.1f} s. Peak RAM {}, planned {}.\n", report.ready_seconds, log::bytes(report.peak_ram_bytes),
             log::bytes(instance.plan().ram_bytes));
  fmt::print("Routing: {}. Medians of {} runs.\n", report.routing, report.repeats);
  fmt::print("Checked: decode is within {:.4f} of prefill in median log-probability", report.decode_difference);
  if (report.cpu_expert_error)
    fmt::print("; CPU experts are within {:.2f}% of the reference", 100 * *report.cpu_expert_error);

  fmt::print("\n\nCeilings\n  {}: RAM read {:.1f} GB/s, matrix rate {:.2f} TOP/s\n", describe(instance, false),
             rates.cpu.memory_read / 1e9, rates.cpu.matrix_flops / 1e12);
  if (rates.gpu) {
    fmt::print("  {}: memory read {:.0f} GB/s, matrix rate {:.0f} TFLOP/s\n", describe(instance, true),
               rates.gpu->memory_read / 1e9, rates.gpu->matrix_flops / 1e12);
    fmt::print("  PCIe upload {:.1f} GB/s; RAM and PCIe at once {:.1f} GB/s\n", rates.gpu->upload / 1e9,
               rates.both_pipes / 1e9);
  }
  if (rates.disk) fmt::print("  Disk read {:.2f} GB/s\n", *rates.disk / 1e9);

  if (const std::optional<AgentRun>& run = report.conversation) {
    fmt::print(
        "\nAn agent's conversation takes {:.1f} s, of which the first prompt takes {:.1f} s.\nA turn waits {:.2f} s "
        "for its first token, and decodes {:.1f} tokens/s. {} prompt tokens were computed.\n",
        run->seconds, run->first_prompt_seconds, run->first_token_seconds, run->decode_tokens_per_second,
        run->computed_prompt_tokens);
    return;
  }
  fmt::print("\n{:<24}{:>9}{:>10}{:>10}{:>10}{:>6}{:>9}   {}\n", "", "ms", "tokens/s", "at floor", "of floor", "hits",
             "by PCIe", "CPU experts");
  for (const auto& [prompt, batch, usage, drafted] : report.rows) {
    const Figures figures(instance, rates, usage);
    fmt::print("{:<24}{:>9.2f}{:>10.1f}{:>10.1f}{:>9.0f}%{:>5.0f}%{:>8.0f}%",
               batch == 0 ? fmt::format("Prefill {}", prompt) : fmt::format("Decode x{} after {}", batch, prompt),
               1e3 * usage.seconds / (batch == 0 ? 1 : usage.steps), figures.speed, figures.floor_speed,
               100 * figures.speed / figures.floor_speed, 100 * figures.hit_share, 100 * figures.pcie_share);
    if (usage.cpu_expert_bytes > 0) {
      fmt::print("   {:.0f}% of the time, {:.1f} GB/s, {:.0f}% of the RAM ceiling",
                 100 * usage.traffic.cpu_seconds / usage.seconds, figures.cpu_rate / 1e9,
                 100 * figures.cpu_rate / rates.cpu.memory_read);
    }
    if (rates.disk) {
      fmt::print("; waits {:.0f}% of the time for {} from disk", 100 * usage.traffic.disk_seconds / usage.seconds,
                 log::bytes(static_cast<size_t>(usage.traffic.disk_bytes)));
    }
    if (figures.right_guesses) fmt::print("; guesses {:.0f}% right", 100 * *figures.right_guesses);
    fmt::print("\n");
    if (!drafted) continue;
    fmt::print("{:<33}{:>10.1f}   {:.2f} drafts and {:.2f} tokens a round; acceptance is replayed\n",
               "Decode with drafts", drafted->tokens_per_second, drafted->drafts_per_round, drafted->tokens_per_round);
  }
}

void print_json(Instance& instance, const BenchReport& report) {
  using Json = nlohmann::ordered_json;
  const MachineRates& rates = report.rates;
  Json ceilings{{"ram_bytes_per_s", rates.cpu.memory_read}, {"cpu_operations_per_s", rates.cpu.matrix_flops}};
  if (rates.gpu) {
    ceilings.update({{"gpu_bytes_per_s", rates.gpu->memory_read},
                     {"gpu_operations_per_s", rates.gpu->matrix_flops},
                     {"pcie_bytes_per_s", rates.gpu->upload},
                     {"both_pipes_bytes_per_s", rates.both_pipes}});
  }
  if (rates.disk) ceilings["disk_bytes_per_s"] = *rates.disk;
  size_t planned_gpu_bytes = 0;
  for (const MemoryItem& item : instance.memory()) planned_gpu_bytes += item.gpu;
  Json rows = Json::array();
  for (const auto& [prompt, batch, usage, drafted] : report.rows) {
    const Figures figures(instance, rates, usage);
    rows.push_back({{"work", batch == 0 ? "prefill" : "decode"},
                    {"prompt_tokens", prompt},
                    {"batch", std::max(batch, 1)},
                    {"tokens", usage.tokens},
                    {"seconds", usage.seconds},
                    {"tokens_per_s", figures.speed},
                    {"floor_tokens_per_s", figures.floor_speed},
                    {"hit_share", figures.hit_share},
                    {"pcie_share", figures.pcie_share},
                    {"right_guess_share", figures.right_guesses ? Json(*figures.right_guesses) : Json()},
                    {"cache_admissions", usage.admissions},
                    {"disk_bytes", usage.traffic.disk_bytes},
                    {"disk_wait_seconds", usage.traffic.disk_seconds},
                    {"cpu_expert_seconds", usage.traffic.cpu_seconds},
                    {"cpu_expert_bytes_per_s", figures.cpu_rate}});
    if (!drafted) continue;
    rows.back()["with_drafts"] = {
        {"tokens_per_s", drafted->tokens_per_second},       {"drafts_per_round", drafted->drafts_per_round},
        {"tokens_per_round", drafted->tokens_per_round},    {"model_ms", 1e3 * drafted->model_seconds},
        {"recording_ms", 1e3 * drafted->recording_seconds}, {"drafting_ms", 1e3 * drafted->drafting_seconds},
        {"cpu_expert_ms", 1e3 * drafted->cpu_seconds},      {"missed_mb", drafted->missed_bytes / 1e6}};
  }
  Json json{{"version", kJsonVersion},
            {"architecture", instance.info().architecture},
            {"dummy_weights", report.dummy_weights},
            {"routing", report.routing},
            {"repeats", report.repeats},
            {"cpu", describe(instance, false)},
            {"gpu", rates.gpu ? Json(describe(instance, true)) : Json()},
            {"gpu_expert_bytes", instance.plan().gpu_expert_bytes},
            {"ram_expert_bytes", instance.plan().ram_expert_bytes},
            {"disk_expert_bytes", instance.plan().disk_expert_bytes},
            {"planned_ram_bytes", instance.plan().ram_bytes},
            {"peak_ram_bytes", report.peak_ram_bytes},
            {"planned_gpu_bytes", planned_gpu_bytes},
            {"used_gpu_bytes", report.used_gpu_bytes},
            {"ready_seconds", report.ready_seconds},
            {"ceilings", ceilings},
            {"rows", rows}};
  if (const std::optional<AgentRun>& run = report.conversation) {
    json["agent"] = {{"seconds", run->seconds},
                     {"first_prompt_seconds", run->first_prompt_seconds},
                     {"first_token_seconds", run->first_token_seconds},
                     {"tokens_per_s", run->decode_tokens_per_second},
                     {"computed_prompt_tokens", run->computed_prompt_tokens}};
  }
  fmt::print("{}\n", json.dump(2, ' ', false, Json::error_handler_t::replace));
}

}  // namespace tandem
