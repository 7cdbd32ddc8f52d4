#include "tools/bench/bench.h"

#include <algorithm>
#include <climits>
#include <future>
#include <random>

#include "base/clock.h"
#include "base/error.h"
#include "tools/bench/checks.h"
#include "tools/bench/cold_tables.h"
#include "tools/bench/report.h"
#include "tools/bench/trace.h"

namespace tandem {
namespace {

constexpr int kCheckedSteps = 32;

class Bench {
 public:
  Bench(const EngineOptions& engine, const BenchOptions& options)
      : options_(options),
        trace_(options.trace ? std::optional(RoutingTrace(*options.trace)) : std::nullopt),
        decode_steps_(trace_ && options.decode_tokens > 0 ? trace_->tokens() : options.decode_tokens),
        sequences_(decode_steps_ > 0 ? std::ranges::max(options.batch_sizes) : 1),
        length_(int64_t{std::ranges::max(options.prompt_tokens)} + std::max(decode_steps_, kCheckedSteps) +
                (options.acceptance.empty() ? 0 : 1)),
        engine_(sized(engine)),
        instance_(engine_, sources(engine), exit_on_fault, routing()) {
    const MemoryPlan& plan = instance_.plan();
    if (length_ > plan.context_length || sequences_ > std::min(plan.slots, instance_.info().step_tokens) ||
        pool_tokens() > int64_t{plan.pages} * kPageTokens) {
      fail("{} sequence(s) of {} tokens exceed the planned limits; lower --prompt-tokens or --batch-sizes", sequences_,
           length_);
    }
    if (trace_ && trace_->tokens() >= instance_.info().vocab_size) {
      fail("the trace has more tokens than the model's vocabulary; give a shorter one");
    }
    if (!options.acceptance.empty() && instance_.model().draft_head() == nullptr)
      fail("--acceptance-lengths needs a model with a draft head");
    report_ = {
        .dummy_weights = engine.dummy_weights,
        .routing = trace_
                       ? fmt::format("decoding replays {}, with {:.0f}% of any guesses right, and prompts are uniform",
                                     options.trace->filename().string(), 100 * options.right_guess_share)
                       : "uniform (random tokens are fed)",
        .repeats = options.repeats,
        .ready_seconds = monotonic_seconds() - started_};
  }

  void run() {
    // Pinned, like the server's engine. The probes' threads may use what this one may.
    std::async(std::launch::async, [&] {
      instance_.pin_caller();
      check();
      if (options_.agent_turns > 0) return measure_conversation();
      for (const int prompt : options_.prompt_tokens) measure(prompt);
    }).get();
    report_.peak_ram_bytes = peak_ram();
    for (Rank& rank : instance_.ranks()) {
      if (const Backend* gpu = rank.gpu()) report_.used_gpu_bytes += gpu->total_bytes() - gpu->free_bytes();
    }
    report_.rates = measure_machine(instance_.hardware(), instance_.model().main_format(), Probe::kThorough);
    report_.rates.disk = instance_.disk_rate();
    (options_.json ? print_json : print_table)(instance_, report_);
  }

 private:
  [[nodiscard]] int64_t pool_tokens() const { return round_up<int64_t>(length_, kPageTokens) * sequences_; }

  [[nodiscard]] EngineOptions sized(EngineOptions engine) const {
    engine.drafts.insists_on_head = true;
    if (options_.acceptance.empty()) engine.drafts.most_tokens = 0;
    if (options_.agent_turns > 0) return engine;  // as a server plans it
    if (!engine.max_total_tokens) engine.max_total_tokens = std::min<int64_t>(pool_tokens(), INT_MAX);
    if (!engine.max_running_requests) engine.max_running_requests = sequences_;
    engine.prefix_cache = false;
    return engine;
  }

  [[nodiscard]] ModelSources sources(const EngineOptions& engine) const {
    ModelSources opened = open_model(engine);
    if (options_.table_file) opened.weights = with_cold_tables(std::move(opened.weights), *options_.table_file);
    return opened;
  }

  [[nodiscard]] ForcedRouting routing() const {
    if (!trace_) return {};
    return [this](int layer, int experts, int picks) {
      std::vector<int32_t> table = trace_->table(layer, experts, picks);
      std::vector<int32_t> guesses = guesses_for(table, layer, experts, picks, options_.right_guess_share);
      return ForcedTables{std::move(table), std::move(guesses)};
    };
  }

  // With a trace, sequences that run together are at different places in it.
  std::vector<std::vector<int32_t>> make_sequences(int count, int prompt, int steps) {
    const int vocabulary = instance_.info().vocab_size;
    const int first_id = trace_ ? trace_->tokens() : 0;
    const int last_id = trace_ ? std::min(first_id + RoutingTrace::kPromptIds, vocabulary) - 1 : vocabulary - 1;
    std::vector sequences(count, std::vector<int32_t>(prompt + steps + 1));
    for (int sequence = 0; sequence < count; ++sequence) {
      std::ranges::generate(sequences[sequence],
                            [&] { return std::uniform_int_distribution(first_id, last_id)(random_); });
      for (int step = 0; trace_ && step < steps; ++step) {
        sequences[sequence][prompt + step] = (step + sequence * trace_->tokens() / count) % trace_->tokens();
      }
    }
    return sequences;
  }

  // This is also the warm-up.
  void check() {
    report_.cpu_expert_error = check_cpu_experts(instance_);
    const int prompt = options_.prompt_tokens.front();
    Workload workload(instance_, make_sequences(1, prompt, kCheckedSteps));
    workload.prefill(0, prompt + kCheckedSteps, prompt);
    const std::vector<float> prefilled = workload.logprobs();
    workload.prefill(0, prompt, prompt);
    workload.decode(1, prompt, prompt + kCheckedSteps);
    report_.decode_difference =
        check_decode_against_prefill(workload.logprobs(), prefilled, trace_ ? 0 : instance_.model().layers());
  }

  void on_caches(void (ExpertCache::*action)()) {
    instance_.on_ranks([&](Rank& rank, int /*index*/) {
      if (ExpertCache* cache = rank.dispatch().cache()) (cache->*action)();
    });
  }

  // A trace starts from an empty cache, warms it with its first half, and is timed on the second.
  Usage time_decode(Workload& workload, int batch, int prompt) {
    if (!trace_) return workload.decode(batch, prompt, prompt + decode_steps_);
    on_caches(&ExpertCache::clear);
    workload.decode(batch, prompt, prompt + decode_steps_ / 2);
    const Usage usage = workload.decode(batch, prompt + decode_steps_ / 2, prompt + decode_steps_);
    on_caches(&ExpertCache::fill);
    return usage;
  }

  // The first run does not count. In it graphs are recorded, and the drafter learns its costs.
  DraftedRun time_drafts(int batch, int prompt) {
    Drafter drafter(instance_, engine_);
    std::vector<DraftedRun> runs;
    for (int repeat = 0; repeat <= options_.repeats; ++repeat) {
      if (trace_) on_caches(&ExpertCache::clear);
      runs.push_back(decode_with_drafts(instance_, drafter, make_sequences(batch, prompt, decode_steps_), prompt,
                                        trace_ ? decode_steps_ / 2 : 0, options_.acceptance));
    }
    if (trace_) on_caches(&ExpertCache::fill);
    std::ranges::sort(runs.begin() + 1, runs.end(), {}, &DraftedRun::tokens_per_second);
    return runs[1 + options_.repeats / 2];
  }

  // The replies go through the trace, and then through it again.
  AgentScript make_conversation() {
    const auto text = [&](int tokens) { return make_sequences(1, tokens - 1, 0).front(); };
    AgentScript conversation{text(options_.agent_tokens[0])};
    for (int turn = 0, place = 0; turn < options_.agent_turns; ++turn) {
      std::vector<int32_t> reply = text(options_.agent_tokens[2]);
      if (trace_) std::ranges::generate(reply, [&] { return place++ % trace_->tokens(); });
      conversation.turns.push_back({text(options_.agent_tokens[1]), std::move(reply)});
    }
    return conversation;
  }

  // Each run starts as a server does, and learns all that it needs on the way.
  void measure_conversation() {
    const std::vector<int>& tokens = options_.agent_tokens;
    if (const int64_t length = tokens[0] + int64_t{options_.agent_turns} * (int64_t{tokens[1]} + tokens[2]);
        length > instance_.info().context_length) {
      fail("the conversation's {} tokens pass the context of {}; lower --agent-turns", length,
           instance_.info().context_length);
    }
    std::vector<AgentRun> runs;
    for (int repeat = 0; repeat < options_.repeats; ++repeat) {
      for (Rank& rank : instance_.ranks()) rank.runner().gpu_pool().release_pages({});
      on_caches(&ExpertCache::clear);
      on_caches(&ExpertCache::fill);
      Drafter drafter(instance_, engine_);
      runs.push_back(converse(instance_, drafter, make_conversation(), options_.acceptance));
    }
    std::ranges::sort(runs, {}, &AgentRun::seconds);
    report_.conversation = runs[runs.size() / 2];
  }

  void measure(int prompt) {
    std::vector<Usage> prefills;
    const size_t prefill_row = report_.rows.size();
    report_.rows.push_back({prompt, 0});
    for (const int batch : decode_steps_ > 0 ? options_.batch_sizes : std::vector{1}) {
      std::vector<Usage> decodes;
      for (int repeat = 0; repeat < options_.repeats; ++repeat) {
        Workload workload(instance_, make_sequences(batch, prompt, decode_steps_));
        for (int sequence = 0; sequence < batch; ++sequence)
          prefills.push_back(workload.prefill(sequence, prompt, prompt - 1));
        if (decode_steps_ > 0) decodes.push_back(time_decode(workload, batch, prompt));
      }
      if (!decodes.empty()) report_.rows.push_back({prompt, batch, median_run(decodes)});
      if (!decodes.empty() && !options_.acceptance.empty()) report_.rows.back().drafted = time_drafts(batch, prompt);
    }
    report_.rows[prefill_row].usage = median_run(prefills);
  }

  static Usage median_run(std::vector<Usage> runs) {
    std::ranges::sort(runs, {}, &Usage::seconds);
    return runs[runs.size() / 2];
  }

  double started_ = monotonic_seconds();
  const BenchOptions& options_;
  std::optional<RoutingTrace> trace_;
  int decode_steps_;
  int sequences_;
  int64_t length_;
  EngineOptions engine_;
  Instance instance_;
  std::mt19937 random_{1};
  BenchReport report_;
};

}  // namespace

void run_bench(const EngineOptions& engine, const BenchOptions& bench) { Bench(engine, bench).run(); }

}  // namespace tandem
