#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "backend/ops/sampling.h"
#include "engine/activity.h"

namespace tandem {

struct SamplingParams {
  int max_new_tokens = 128;  // 0 scores the prompt and stops
  int min_new_tokens = 0;    // stop tokens cannot be drawn before this many
  float temperature = 1;     // 0 is greedy
  float top_p = 1;
  int top_k = -1;
  float min_p = 0;
  // The penalties count generated tokens only.
  float frequency_penalty = 0;
  float presence_penalty = 0;
  float repetition_penalty = 1;
  std::optional<uint64_t> seed;
  std::vector<int32_t> stop_token_ids;  // all of them, the model's own included
  std::vector<std::pair<int32_t, float>> logit_bias;
};

// Narrows the tokens that one sequence may draw. It does its work elsewhere, and nothing is drawn for the sequence
// until it is ready. Every call is quick.
class Constraint {
 public:
  virtual ~Constraint() = default;

  [[nodiscard]] virtual bool ready() const = 0;

  // Call the methods below only while ready() is true.

  // Why the sequence cannot go on, or empty.
  [[nodiscard]] virtual const std::string& problem() const = 0;
  // A bit for each token of the model, the lowest first.
  [[nodiscard]] virtual std::span<const uint32_t> allowed() const = 0;
  virtual void advance(int32_t token) = 0;
};

// For benchmarks: what a request says whatever the model predicts, and how often a draft head guesses that.
struct Replay {
  std::vector<int32_t> output;
  std::vector<double> acceptance;  // of each draft of a round, if those before it were right; later ones are all wrong

  [[nodiscard]] int32_t token(size_t index) const { return output[index % output.size()]; }
};

struct Request {
  std::vector<int32_t> prompt;
  SamplingParams sampling;
  std::optional<int> score_prompt_from;  // first position to score; at least 1, as nothing predicts position 0
  int top_logprobs = 0;
  int place_in_batch = 0;                  // of those that one client sent together
  std::shared_ptr<Constraint> constraint;  // optional
  std::string cache_salt;                  // only requests with the same one share cached prefixes
  std::shared_ptr<const Replay> replay;    // optional
};

// Log-probabilities are the model's own: before temperature, penalties and bias.
struct TokenScore {
  int32_t token = 0;
  float logprob = 0;
  std::vector<std::pair<int32_t, float>> top;  // likeliest first
};

// kRefused is a failure that is the request's own fault.
enum class Finish : uint8_t { kNotYet, kStopToken, kLength, kFailed, kRefused };

struct Event {
  std::vector<TokenScore> prompt_scores;  // all of them, in the first event
  std::optional<TokenScore> token;        // absent only when max_new_tokens is 0, or on failure
  Finish finish = Finish::kNotYet;
  std::string error;           // with a failure
  int cached_tokens = 0;       // of the prompt, which were not computed again
  double prefill_seconds = 0;  // of the steps that computed the rest of it
  int decode_steps = 0;        // so far. With drafts, one may give several tokens.

  [[nodiscard]] bool failed() const { return finish == Finish::kFailed || finish == Finish::kRefused; }
};

// Runs on the engine's thread, so it must be quick and must not throw. Returning false ends the request at once.
using EventSink = std::function<bool(Event)>;

// Set it, from any thread, to drop the request. No event announces that.
using CancelFlag = std::shared_ptr<std::atomic<bool>>;

struct ModelInfo {
  std::string architecture;  // "DeepseekV4ForCausalLM"
  std::string model_type;    // "deepseek_v4"
  int vocab_size = 0;
  int context_length = 0;              // the most that a prompt and its output may hold together
  std::vector<int32_t> eos_token_ids;  // from config.json and generation_config.json
  int pool_tokens = 0;                 // of attention state, for all sequences together
  int slots = 0;                       // sequences that run at once
  int step_tokens = 0;
  bool reuses_prefixes = false;
  int ranks = 1;
};

struct DraftTotals {
  double rounds = 0;  // decode steps, counted for each sequence
  double checked = 0;
  double accepted = 0;
};

struct EngineStats {
  int running = 0;
  int waiting = 0;
  int used_tokens = 0;  // in the pages of running sequences
  int idle_prefix_tokens = 0;
  int ram_prefix_tokens = 0;
  double seconds_in_step = 0;  // the one under way
  // Totals of the experts that steps have needed, by where their bytes came from.
  double expert_hit_bytes = 0;
  double expert_cpu_bytes = 0;
  double expert_pcie_bytes = 0;
  double expert_admitted_bytes = 0;  // into the GPU's cache
  double expert_cached_bytes = 0;    // that it holds now
  double expert_disk_bytes = 0;      // of the CPU's and the link's
  double expert_guesses = 0;
  double right_expert_guesses = 0;
  double prefill_pauses = 0;
  DraftTotals drafts;
};

// Turns token ids into token ids.
class Generator {
 public:
  virtual ~Generator() = default;

  [[nodiscard]] virtual const ModelInfo& info() const = 0;

  // Queues a request that passed validate(). Safe from any thread.
  virtual CancelFlag submit(Request request, EventSink sink) = 0;

  // These too are safe from any thread, and quick.
  [[nodiscard]] virtual EngineStats stats() const = 0;
  // At most a moment old. The first call has the machine measured, for the floor, once nothing runs.
  virtual Activity activity() = 0;
  // Requests submitted afterwards reuse nothing of those that have ended.
  virtual void flush_cache() = 0;
};

// Throws BadRequest for an empty prompt, an id or option out of range, or a prompt and max_new_tokens that together
// pass the context.
void validate(const Request& request, const ModelInfo& model);

}  // namespace tandem
