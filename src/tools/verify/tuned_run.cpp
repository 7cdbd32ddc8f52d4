#include "tools/verify/tuned_run.h"

#include <future>
#include <numeric>

#include "base/error.h"
#include "engine/startup/instance.h"

namespace tandem {
namespace {

// Has rank 0 copy each block's results to fixed places, so that a recorded step does so again when it is replayed.
class Recorder final : public BlockTap {
 public:
  Recorder(Backend& device, int blocks, const StepLimits& limits)
      : limits_(limits),
        picks_per_token_(blocks),
        outputs_{device.allocate_mapped(sizeof(float) * blocks * limits.tokens * limits.hidden)},
        picks_{device.allocate_mapped(sizeof(Pick) * blocks * limits.tokens * limits.picks)} {}

  void on_picks(const Pass& pass, int /*layer*/, Pick* picks, int picks_per_token) override {
    if (pass.rank != 0) return;
    picks_per_token_[block_] = picks_per_token;
    pass.backend.copy(picks_of(block_), picks, sizeof(Pick) * pass.step.count * picks_per_token);
  }

  void on_output(const Pass& pass, Rows output) override {
    if (pass.rank != 0) return;
    for (int row = 0; row < output.count; ++row)
      pass.backend.copy(output_of(block_, row), output.row(row), sizeof(float) * limits_.hidden);
    block_ = (block_ + 1) % picks_per_token_.size();
  }

  void append_step(int tokens, std::vector<BlockRecord>& records) const {
    records.resize(picks_per_token_.size());
    for (size_t block = 0; block < records.size(); ++block) {
      auto& [output, picks] = records[block];
      output.insert(output.end(), output_of(block, 0), output_of(block, tokens));
      picks.insert(picks.end(), picks_of(block), picks_of(block) + ptrdiff_t{tokens} * picks_per_token_[block]);
    }
  }

 private:
  [[nodiscard]] float* output_of(size_t block, int row) const {
    return outputs_.get() + (block * limits_.tokens + row) * limits_.hidden;
  }
  [[nodiscard]] Pick* picks_of(size_t block) const { return picks_.get() + block * limits_.tokens * limits_.picks; }

  StepLimits limits_;
  std::vector<int> picks_per_token_;  // by block
  Array<float> outputs_;
  Array<Pick> picks_;
  size_t block_ = 0;
};

std::string describe_hardware(Instance& instance) {
  Rank& first = instance.ranks().front();
  return fmt::format("{}{}{}", first.gpu() != nullptr ? first.gpu()->description() + " and " : "",
                     first.cpu().description(),
                     instance.info().ranks > 1 ? fmt::format(", in {} ranks", instance.info().ranks) : "");
}

void run_steps(Instance& instance, int decode_tokens, TunedRun& run) {
  Rank& first = instance.ranks().front();
  StepLimits limits = first.runner().limits();
  limits.tokens = std::min(limits.tokens, run.prompt_tokens);
  Recorder recorder(first.device(), 2 * instance.model().layers(), limits);
  for (Rank& rank : instance.ranks()) rank.runner().set_tap(recorder);

  const int length = run.prompt_tokens + decode_tokens;
  std::vector<int32_t> pages(ceil_div(length, kPageTokens));
  std::iota(pages.begin(), pages.end(), 0);
  for (int done = 0; done < length;) {
    const int count = std::clamp(run.prompt_tokens - done, 1, limits.tokens);
    const Sample sample = instance.run(
        {{Segment::of(run.tokens, done, count, 0, pages)}, {{count - 1, {.top_count = kComparedLogprobs}}}})[0];
    recorder.append_step(count, run.blocks);
    done += count;
    if (done >= run.prompt_tokens) run.samples.push_back(sample);
    if (done >= run.prompt_tokens && done < length) run.tokens.push_back(std::max(sample.chosen.token, 0));
  }
}

}  // namespace

TunedRun run_tuned(const EngineOptions& options, ModelSources sources, std::span<const int32_t> prompt,
                   int decode_tokens) {
  Instance instance(options, std::move(sources));
  if (std::ssize(prompt) + decode_tokens > instance.info().context_length) {
    fail("{} tokens and {} decoded ones pass the context of {}; lower --prompt-tokens", prompt.size(), decode_tokens,
         instance.info().context_length);
  }
  TunedRun run{describe_hardware(instance), static_cast<int>(prompt.size())};
  for (const int32_t token : prompt) run.tokens.push_back(token % instance.info().vocab_size);
  std::async(std::launch::async, [&] {
    instance.pin_caller();
    run_steps(instance, decode_tokens, run);
  }).get();
  return run;
}

}  // namespace tandem
