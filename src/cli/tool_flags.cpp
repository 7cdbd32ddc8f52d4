#include "cli/tool_flags.h"

#include <algorithm>
#include <cmath>

namespace tandem {
namespace {

using Value = const FlagValue&;

// Memory is sold in these, and called GB.
double read_gibibytes(Value value) { return value.number(0.001, 1e6) * 0x1p30; }

double read_rate(Value value, double unit) { return value.number(0.001, 1e6) * unit; }

ComputeCapability read_capability(Value value) {
  const int tenths = static_cast<int>(std::lround(10 * value.number(8, 99)));
  return {tenths / 10, tenths % 10};
}

// From the mean tokens of rounds of each depth, as they are published, to each draft's chance after right ones.
std::vector<double> read_acceptance(const FlagValue& value) {
  std::vector<double> chances;
  double length = 1;
  double reached = 1;
  for (const std::string& text : value.texts()) {
    const double next = FlagValue(value.flag(), {text}).number(length, length + 1);
    chances.push_back(reached > 0 ? std::min((next - length) / reached, 1.0) : 0);
    reached = next - length;
    length = next;
  }
  return chances;
}

}  // namespace

FlagGroup bench_flags(BenchOptions& options) {
  return {
      "Benchmark",
      {
          {"--prompt-tokens TOKENS...", "Lengths of the timed prefills (default 512)",
           [&](Value v) { options.prompt_tokens = v.sizes(); }},
          {"--decode-tokens N", "Decode steps to time after each (default 128); 0 for none",
           [&](Value v) { options.decode_tokens = v.integer(0); }},
          {"--batch-sizes N...", "Sequences that decode together (default 1)",
           [&](Value v) { options.batch_sizes = v.integers(1); }},
          {"--routing ROUTING", "uniform (default), or a trace file for decoding to follow",
           [&](Value v) { options.trace = v.text() == "uniform" ? std::nullopt : std::optional(v.path()); }},
          {"--right-guesses SHARE", "Under a trace, the share of guessed picks that are right (default 0.75)",
           [&](Value v) { options.right_guess_share = v.number(0, 1); }},
          {"--acceptance-lengths TOKENS...",
           "Also decodes with drafts from the model's head. A round of 1, 2 and more drafts is made to give these "
           "mean numbers of tokens",
           [&](Value v) { options.acceptance = read_acceptance(v); }},
          {"--agent-turns N", "Times an agent's conversation of so many turns instead, through the prefix cache",
           [&](Value v) { options.agent_turns = v.integer(1, 10'000); }},
          {"--agent-tokens TOKENS...", "Its first prompt, and what a turn adds and generates (default 20000 2000 400)",
           [&](Value v) {
             options.agent_tokens = v.sizes();
             if (options.agent_tokens.size() != 3 || std::ranges::min(options.agent_tokens) < 2)
               v.refuse("three counts of 2 or more");
           }},
          {"--table-file FILE", "Each row of an n-gram table waits for an uncached read from this large file",
           [&](Value v) { options.table_file = v.path(); }},
          {"--json", "Print the results as JSON", [&](Value) { options.json = true; }},
          {"--repeats N", "How often to time both (default 3)", [&](Value v) { options.repeats = v.integer(1); }},
      }};
}

FlagGroup plan_flags(PlanOptions& options) {
  MachineDescription& machine = options.machine;
  return {
      "Plan. These describe another machine; the parts left out are this one's",
      {
          {"--ram GIB", "RAM that is free for Tandem, which is less than what is installed",
           [&](Value v) { machine.ram = read_gibibytes(v); }},
          {"--ram-bandwidth GB/S", "What all cores together read",
           [&](Value v) { machine.ram_read = read_rate(v, 1e9); }},
          {"--cores N", "Of all sockets together; --cpu-isa names their kernels",
           [&](Value v) { machine.cores = v.integer(1, 2048); }},
          {"--sockets N", "Or NUMA nodes (default 1)", [&](Value v) { machine.sockets = v.integer(1, 64); }},
          {"--gpu-memory GIB", "Of each GPU; --tp counts them",
           [&](Value v) { machine.gpu_memory = read_gibibytes(v); }},
          {"--gpu-bandwidth GB/S", "Of its memory (default 900)",
           [&](Value v) { machine.gpu_read = read_rate(v, 1e9); }},
          {"--pcie-bandwidth GB/S", "25 (default) for PCIe 4 with 16 lanes, 50 for PCIe 5",
           [&](Value v) { machine.upload = read_rate(v, 1e9); }},
          {"--gpu-tflops N", "Dense BF16 (default 150)", [&](Value v) { machine.gpu_operations = read_rate(v, 1e12); }},
          {"--gpu-capability X.Y", "Its compute capability (default 8.0)",
           [&](Value v) { machine.capability = read_capability(v); }},
          {"--json", "Print the plan as JSON", [&](Value) { options.json = true; }},
      }};
}

FlagGroup verify_flags(VerifyOptions& options) {
  return {"Verify",
          {
              {"--prompt-tokens N", "Tokens to prefill (default 64)",
               [&](Value v) { options.prompt_tokens = v.integer(8, 1024); }},
              {"--decode-tokens N", "Tokens to decode after them (default 8)",
               [&](Value v) { options.decode_tokens = v.integer(0, 256); }},
              {"--plant-fault PREFIX", "Have the tuned path read zeros for the tensors so named, to see it fail",
               [&](Value v) { options.planted_fault = v.text(); }},
              {"--plant-bytes N", "Zero only the first N bytes of each, for a subtle fault",
               [&](Value v) { options.fault_bytes = v.integer(1, INT32_MAX); }},
              {"--json", "Print the outcome as JSON", [&](Value) { options.json = true; }},
          }};
}

}  // namespace tandem
