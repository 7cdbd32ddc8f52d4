#include "server/metrics.h"

#include <fmt/format.h>

#include "base/clock.h"

namespace tandem::server {
namespace {

std::string escape_label(std::string_view text) {
  std::string escaped;
  for (const char c : text) {
    if (c == '\\' || c == '"' || c == '\n') escaped += '\\';
    escaped += c == '\n' ? 'n' : c;
  }
  return escaped;
}

double share(double part, double whole) { return whole > 0 ? part / whole : 0; }

}  // namespace

class Metrics::Writer {
 public:
  explicit Writer(std::string_view model_name) : labels_(fmt::format(R"(model_name="{}")", escape_label(model_name))) {}

  void describe(std::string_view name, std::string_view type, std::string_view help) {
    text += fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", name, help, type);
  }
  void sample(std::string_view name, double value, std::string_view label = {}) {
    text += fmt::format("{}{{{}{}{}}} {}\n", name, labels_, label.empty() ? "" : ",", label, value);
  }
  void value(std::string_view name, std::string_view help, double value) {
    describe(name, name.ends_with("_total") ? "counter" : "gauge", help);
    sample(name, value);
  }
  void histogram(const std::string& name, std::string_view help, const Histogram& histogram) {
    describe(name, "histogram", help);
    for (size_t i = 0; i < kBounds.size(); ++i) {
      sample(name + "_bucket", histogram.at_most[i], fmt::format(R"(le="{}")", kBounds[i]));
    }
    sample(name + "_bucket", histogram.count, R"(le="+Inf")");
    sample(name + "_sum", histogram.sum);
    sample(name + "_count", histogram.count);
  }

  std::string text;

 private:
  std::string labels_;
};

void Metrics::Histogram::add(double seconds) {
  for (size_t i = 0; i < kBounds.size(); ++i) at_most[i] += seconds <= kBounds[i] ? 1 : 0;
  ++count;
  sum += seconds;
}

void Metrics::count_prompt(size_t tokens, int cached_tokens, double seconds_to_first_token) {
  const std::scoped_lock lock(mutex_);
  prompt_tokens_ += tokens;
  cached_tokens_ += cached_tokens;
  first_token_.add(seconds_to_first_token);
}

void Metrics::count_token(std::optional<double> seconds) {
  const auto now = static_cast<int64_t>(monotonic_seconds());
  const std::scoped_lock lock(mutex_);
  ++generated_tokens_;
  Second& second = recent_[now % recent_.size()];
  second = {now, second.time == now ? second.tokens + 1 : 1};
  if (seconds) between_tokens_.add(*seconds);
}

void Metrics::count_finished(double seconds) {
  const std::scoped_lock lock(mutex_);
  whole_.add(seconds);
}

double Metrics::recent_tokens_per_second() const {
  const auto now = static_cast<int64_t>(monotonic_seconds());
  double tokens = 0;
  for (const Second& second : recent_)
    tokens += second.time < now && second.time >= now - kRateSeconds ? second.tokens : 0;
  return tokens / kRateSeconds;
}

std::string Metrics::render(std::string_view model_name, const ModelInfo& model, const EngineStats& engine) const {
  const std::scoped_lock lock(mutex_);
  Writer out(model_name);
  out.value("sglang:prompt_tokens_total", "Prompt tokens, cached ones too.", prompt_tokens_);
  out.value("sglang:cached_tokens_total", "Prompt tokens that came from the prefix cache.", cached_tokens_);
  out.value("sglang:generation_tokens_total", "Tokens generated.", generated_tokens_);
  out.value("sglang:num_requests_total", "Sequences that ran to their end.", whole_.count);
  out.value("sglang:num_running_reqs", "Sequences running.", engine.running);
  out.value("sglang:num_queue_reqs", "Sequences waiting.", engine.waiting);
  out.value("sglang:num_used_tokens", "Attention state that running sequences hold.", engine.used_tokens);
  out.value("sglang:max_total_num_tokens", "Attention state in all.", model.pool_tokens);
  out.value("sglang:token_usage", "The share of attention state in use.", share(engine.used_tokens, model.pool_tokens));
  out.value("sglang:cache_hit_rate", "The cached share of all prompt tokens.", share(cached_tokens_, prompt_tokens_));
  out.value("sglang:gen_throughput", "Tokens a second, over the last five.", recent_tokens_per_second());
  out.histogram("sglang:time_to_first_token_seconds", "From arrival to the first token.", first_token_);
  out.histogram("sglang:inter_token_latency_seconds", "From one token to the next.", between_tokens_);
  out.histogram("sglang:e2e_request_latency_seconds", "From arrival to the last token.", whole_);

  out.describe("tandem:prefix_cache_tokens", "gauge", "Cached tokens that no sequence is using.");
  out.sample("tandem:prefix_cache_tokens", engine.idle_prefix_tokens, R"(tier="pages")");
  out.sample("tandem:prefix_cache_tokens", engine.ram_prefix_tokens, R"(tier="ram")");
  out.value(
      "tandem:expert_hit_rate", "Of all expert bytes needed, the share that the GPU held.",
      share(engine.expert_hit_bytes, engine.expert_hit_bytes + engine.expert_cpu_bytes + engine.expert_pcie_bytes));
  out.describe("tandem:expert_bytes_total", "counter", "Expert bytes needed, in layers that have experts off the GPU.");
  out.sample("tandem:expert_bytes_total", engine.expert_hit_bytes, R"(pipe="gpu")");
  out.sample("tandem:expert_bytes_total", engine.expert_cpu_bytes, R"(pipe="cpu")");
  out.sample("tandem:expert_bytes_total", engine.expert_pcie_bytes, R"(pipe="pcie")");
  out.value("tandem:expert_cache_upload_bytes_total", "Bytes admitted to the GPU's expert cache.",
            engine.expert_admitted_bytes);
  out.value("tandem:expert_cache_bytes", "Bytes that the GPU's expert cache holds.", engine.expert_cached_bytes);
  out.value("tandem:expert_disk_bytes_total", "Of the expert bytes needed, those read from disk.",
            engine.expert_disk_bytes);
  out.value("tandem:expert_guess_accuracy", "Of the picks guessed before attention, the share that were right.",
            share(engine.right_expert_guesses, engine.expert_guesses));
  out.describe("tandem:expert_guesses_total", "counter", "Picks guessed before attention, over all ranks.");
  out.sample("tandem:expert_guesses_total", engine.right_expert_guesses, R"(outcome="right")");
  out.sample("tandem:expert_guesses_total", engine.expert_guesses - engine.right_expert_guesses, R"(outcome="wrong")");
  out.value("sglang:spec_accept_length", "Tokens that a decode step has given each sequence, on average.",
            1 + share(engine.drafts.accepted, engine.drafts.rounds));
  out.describe("tandem:drafts_total", "counter", "Drafted tokens that a step has checked.");
  out.sample("tandem:drafts_total", engine.drafts.accepted, R"(outcome="accepted")");
  out.sample("tandem:drafts_total", engine.drafts.checked - engine.drafts.accepted, R"(outcome="rejected")");
  out.value("tandem:prefill_pauses_total", "Times that a long prompt paused for other requests.",
            engine.prefill_pauses);
  return std::move(out.text);
}

}  // namespace tandem::server
