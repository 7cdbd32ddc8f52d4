#include "cli/other_servers_flags.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/strings.h"

namespace tandem {
namespace {

struct Equivalent {
  std::string_view flags;
  std::string_view remedy;
};

constexpr auto kEquivalents = std::to_array<Equivalent>({
    {"-m", "use --model"},
    {"-hf -hfr --hf-repo -hff --hf-file", "use --model org/repo:Q4_K_M"},
    {"-hft --hf-token", "set HF_TOKEN"},
    {"--offline", "set HF_HUB_OFFLINE=1"},
    {"-a --alias", "use --served-model-name"},
    {"-c --ctx-size --max-model-len", "use --context-length"},
    {"-np --parallel --max-num-seqs", "use --max-running-requests"},
    {"-t --threads -tb --threads-batch", "use --kt-cpuinfer, or leave it to Tandem"},
    {"-b --batch-size -ub --ubatch-size --max-num-batched-tokens", "use --chunked-prefill-size, or leave it to Tandem"},
    {"-ngl --gpu-layers --n-gpu-layers -ncmoe --n-cpu-moe -cmoe --cpu-moe -ot --override-tensor -fit --fit "
     "--cpu-offload-gb",
     "leave out, as Tandem puts all that fits on the GPU (--kt-num-gpu-experts sets fewer experts)"},
    {"--gpu-memory-utilization -fitt --fit-target", "use --mem-fraction-static, or leave it to Tandem"},
    {"-tp -sm --split-mode -ts --tensor-split", "use --tp with the number of GPUs"},
    {"-mg --main-gpu -dev", "set CUDA_VISIBLE_DEVICES"},
    {"-ctk --cache-type-k -ctv --cache-type-v", "use --kv-cache-dtype fp8_e4m3 to halve the cache"},
    {"-cram --cache-ram --swap-space", "use --hicache-size, in GB"},
    {"--no-enable-prefix-caching --no-cache-prompt", "use --disable-radix-cache"},
    {"--enforce-eager", "use --disable-cuda-graph"},
    {"-s --seed", "use --random-seed"},
    {"--temp --temperature --top-k --top-p --min-p --repeat-penalty --presence-penalty --frequency-penalty -n "
     "--n-predict --override-generation-config",
     R"(use --preferred-sampling-params '{"temperature": 0.6, "top_k": 20}')"},
    {"--chat-template-file", "use --chat-template"},
    {"--chat-template-kwargs --reasoning-budget", "use --default-chat-template-kwargs"},
    {"--hf-overrides --override-kv --rope-scaling --rope-scale --yarn-orig-ctx", "use --json-model-override-args"},
    {"-fa --flash-attn --jinja -cb --cont-batching --enable-prefix-caching --enable-chunked-prefill --cache-reuse "
     "--enable-auto-tool-choice --reasoning-format --metrics --no-context-shift",
     "leave out, as Tandem does that without a flag"},
    {"--no-mmap --mlock -rtr --run-time-repack -fmoe --fused-moe -mla -amb -kvu --kv-unified --no-warmup --prio "
     "--block-size --enable-expert-parallel --no-webui",
     "leave out, as Tandem has no such setting"},
    {"--mmproj -mm --no-mmproj --language-model-only", "leave out, as Tandem serves text alone"},
    {"-md --model-draft", "--speculative-draft-model-path, for the model's own MTP or DSpark layers"},
    {"--spec-type --draft-max --speculative-config",
     "leave out, as drafts are on by default; see --speculative-algorithm"},
});

bool is_known(std::span<const FlagGroup> groups, std::string_view typed) try {
  find_flag(groups, typed);
  return true;
} catch (const UsageError&) {
  return false;
}

}  // namespace

std::optional<std::string> explain_other_servers_flags(std::span<const FlagGroup> groups,
                                                       std::span<const std::string> arguments) {
  std::vector<std::string> sentences;
  for (const auto& [flags, remedy] : kEquivalents) {
    std::vector<std::string> given;
    for (const std::string& word : arguments) {
      std::string typed = word.substr(0, word.find('='));
      std::ranges::replace(typed, '_', '-');  // as both programs allow
      if (typed.starts_with('-') && is_among(typed, flags) && std::ranges::count(given, typed) == 0 &&
          !is_known(groups, typed))
        given.push_back(typed);
    }
    if (!given.empty()) sentences.push_back(fmt::format("{}: {}", fmt::join(given, ", "), remedy));
  }
  if (sentences.empty()) return std::nullopt;
  return fmt::format("Tandem takes SGLang's flags, not llama.cpp's or vLLM's. {}", fmt::join(sentences, ". "));
}

}  // namespace tandem
