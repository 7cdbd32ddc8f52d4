// The tables follow SGLang 1.0.1 and the fork that KTransformers installs. Semicolons part the flags' synopses.
// A flag has no effect only if ignoring it changes neither the answers, nor the form of replies, nor who has access.
#include "cli/sglang_flags.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <ranges>
#include <tuple>

namespace tandem {
namespace {

// Those in published launch lines. The help lists them, and they win a prefix that a rarer flag shares.
constexpr std::string_view kCommonTuning =
    "--init-expert-location FILE; --kt-enable-dynamic-expert-update; --record-kt-gpu-expert-distribution;"
    "--expert-distribution-recorder-mode MODE; --enable-mixed-chunk; --disable-chunked-prefix-cache;"
    "--attention-backend NAME; --fp8-gemm-backend NAME; --moe-runner-backend NAME; --lora-backend NAME;"
    "--disable-shared-experts-fusion; --enable-p2p-check; --disable-custom-all-reduce; --trust-remote-code;"
    "--model-loader-extra-config JSON; --skip-server-warmup; --enable-metrics; --log-requests;"
    "--enable-hierarchical-cache; --enable-cache-report;"
    "--speculative-moe-runner-backend NAME; --schedule-policy NAME;"
    "--sleep-on-idle; --enable-dp-attention";

constexpr std::array<std::string_view, 9> kRareTuning{
    // Kernels and graphs
    "--nsa-*; --dsa-*; --dsv4-*; --flashinfer-*; --triton-*; --mamba-*; --linear-*; --cuda-graph-*; --piecewise-*;"
    "--decode-attention-backend NAME; --prefill-attention-backend NAME; --sampling-backend NAME;"
    "--grammar-backend NAME; --fp4-gemm-backend NAME; --bf16-gemm-backend NAME; --model-impl NAME;"
    "--prefill-kv-cache-dequant-dtype TYPE; --indexer-kv-cache-dtype TYPE; --enable-fp32-lm-head; --enable-tf32-matmul;"
    "--enable-flashinfer-*; --disable-flashinfer-*; --enable-flashmla-*; --enable-dsa-*; --enable-nsa-*;"
    "--enable-fused-*; --enable-aiter-*; --disable-aiter-*; --enable-torch-*; --torch-compile-max-bs N;"
    "--enable-lean-attention; --enable-nvidia-megakernel; --enable-flashindexer; --enable-fp4-indexer;"
    "--enable-deepseek-v4-fp4-indexer; --enable-w4a4-mxfp4-megamoe; --enforce-*; --disable-prefill-cuda-graph;"
    "--disable-cuda-graph-padding; --enable-piecewise-cuda-graph; --disable-piecewise-cuda-graph;"
    "--enable-cudagraph-gc; --enable-profile-cuda-graph; --disable-outlines-disk-cache;"
    "--debug-cuda-graph; --context-bucket N; --enable-amd-monokernel; --enable-rocm-allreduce-fusion; --enable-mamba-*;"
    "--enable-linear-*; --enable-precise-embedding-interpolation",
    // How the GPUs of --tp divide the work
    "--ep-*; --eplb-*; --enable-eplb; --deepep-*; --moe-*; --attn-*; --cp-*; --dcp-*; --dwdp-size N;"
    "--attention-data-parallel-size N; --attention-context-parallel-size N; --decode-context-parallel-size N;"
    "--enable-dp-*; --enable-attn-*; --enable-prefill-cp; --enable-cp-decode-attn-tp; --enable-kv-cache-sharding;"
    "--enable-dense-mlp-attn-tp; --enable-layernorm-sp; --enable-waterfill; --shared-experts-*; --dense-dwdp-size N;"
    "--lm-head-vp-size N; --disable-attn-tp-gather; --enable-two-batch-overlap; --enable-single-batch-overlap;"
    "--tbo-token-distribution-threshold SHARE; --load-balance-method NAME; --pp-max-micro-batch-size N;"
    "--pp-async-batch-depth N; --max-ep-size N; --fuseep-mode MODE; --enable-tp-lm-head-all-to-all;"
    "--enable-shared-experts-attn-tp; --layernorm-sp-min-tokens N; --boundary-reduction MODE",
    // Collectives and processes
    "--nccl-port PORT; --dist-init-addr, --nccl-init-addr ADDRESS; --dist-timeout SECONDS; --enable-nccl-nvls;"
    "--enable-symm-mem; --enable-mscclpp; --pre-warm-nccl; --enable-quant-communications; --numa-node NODE...;"
    "--use-ray; --gc-*; --soft-watchdog-timeout SECONDS; --tokenizer-worker-num N; --detokenizer-worker-num N;"
    "--tokenizer-backend NAME; --enable-tokenizer-batch-encode; --disable-tokenizer-batch-decode;"
    "--enable-dynamic-batch-tokenizer; --dynamic-batch-tokenizer-*; --batch-notify-size N; --stream-interval N",
    // Scheduling
    "--schedule-*; --scheduler-recv-interval N; --disable-overlap-schedule; --num-continuous-decode-steps N;"
    "--enable-dynamic-chunking; --prefill-max-requests N; --prefill-decode-*; --enable-prefill-delayer;"
    "--prefill-delayer-*; --enable-priority-scheduling; --priority-scheduling-preemption-threshold N;"
    "--disable-priority-preemption; --default-priority-value N; --retraction-policy NAME; --min-free-slots-delay N;"
    "--shortest-prefill-aging-factor N; --uniboost-gamma N; --enable-uniboost-gamma-ada",
    // Memory and caches
    "--c128-page-size N; --swa-*; --disable-hybrid-swa-memory; --max-mamba-cache-size N; --radix-*; --enable-hicache;"
    "--hicache-write-policy NAME; --hicache-io-backend NAME; --hicache-mem-layout NAME; --hicache-host-*;"
    "--hicache-storage-*; --disable-hicache-numa-detect; --enable-lmcache; --lmcache-config-file FILE; --enable-flexkv;"
    "--flexkv-config-file FILE; --enable-hisparse; --hisparse-config JSON; --strip-thinking-cache;"
    "--enable-page-major-kv-layout; --enable-unified-memory; --enable-session-radix-cache; --cpu-offload-gb GB;"
    "--offload-*; --enable-paged-experts; --paged-experts-*; --enable-response-store; --file-storage-path FOLDER;"
    "--hybrid-cache-checkpoints-level N; --unified-cache-*; --enable-unified-cache-external-linker;"
    "--enable-linker-mla-dedup; --hierarchical-sparse-attention-extra-config JSON",
    // Loading
    "--weight-loader-*; --weight-cache-*; --startup-weight-load-mode MODE; --warmups NAMES; --model-config-parser NAME",
    // Drafting
    "--speculative-*; --enable-multi-layer-eagle; --spec-trace-dir FOLDER",
    // Images and audio, which no request may hold
    "--mm-*; --disable-multimodal; --language-model-only; --limit-mm-data-per-request JSON;"
    "--disable-fast-image-processor; --image-processor-backend NAME; --keep-mm-feature-on-device;"
    "--enable-broadcast-mm-inputs-process; --enable-prefix-mm-cache; --enable-mm-global-cache",
    // Logs, metrics and traces
    "--log-level-http LEVEL; --log-requests-*; --log-schedule-decisions; --decode-log-interval N; --show-time-cost;"
    "--uvicorn-access-log-exclude-prefixes PATH...; --crash-dump-folder FOLDER; --enable-request-time-stats-logging;"
    "--enable-metrics-for-all-schedulers; --enable-mfu-metrics; --collect-tokens-histogram; --bucket-*;"
    "--prompt-tokens-buckets RULE...; --generation-tokens-buckets RULE...; --tokenizer-metrics-*;"
    "--extra-metric-labels JSON; --export-metrics-*; --enable-trace; --trace-modules NAMES; --otlp-*;"
    "--expert-distribution-recorder-buffer-size N; --enable-expert-distribution-metrics; --enable-nan-detection;"
    "--enable-layerwise-nvtx-marker; --enable-forward-pass-metrics; --forward-pass-metrics-*;"
    "--expert-balancedness-report-mode MODE; --load-snapshot-publish-interval N",
};

struct Refusal {
  std::string_view flags;
  std::string_view remedy;
  std::string_view harmless = {};  // values that have no effect, with semicolons between them
};

constexpr std::string_view kLoraRemedy = "LoRA adapters are not supported. Merge the adapter into the checkpoint";
constexpr std::string_view kOneMachineRemedy =
    "one server runs on one machine. Drop the flag and set --tp to this machine's GPUs; experts that do not fit them "
    "stay in RAM";
constexpr std::string_view kVisibleGpusRemedy = "choose the GPUs with CUDA_VISIBLE_DEVICES instead";

constexpr Refusal kCommonRefusal{"--enable-lora; --lora-paths; --kt-lora-path; --kt-expert-lora-path", kLoraRemedy};

constexpr auto kRareRefusals = std::to_array<Refusal>({
    {"--dp-size, --data-parallel-size, --dp N",
     "there is no data parallelism within a server. Drop the flag, as --tp alone splits the model over the GPUs, or "
     "run "
     "a server for each replica behind SGLang's router",
     "1"},
    {"--nnodes N", kOneMachineRemedy, "1"},
    {"--node-rank N", kOneMachineRemedy, "0"},
    {"--pp-size, --pipeline-parallel-size, --pp N",
     "there is no pipeline parallelism. Drop the flag and set --tp to this machine's GPUs", "1"},
    {"--base-gpu-id N", kVisibleGpusRemedy, "0"},
    {"--gpu-id-step N", kVisibleGpusRemedy, "1"},
    {"--dtype TYPE", "weights are used in the type in which they are stored, and never cast. Drop the flag",
     "auto; bfloat16"},
    {"--tokenizer-mode MODE", "only Hugging Face and tiktoken files are read. Name such files with --tokenizer-path",
     "auto; slow"},
    {"--weight-version NAME", "replies always say 'default'. Put the version into --served-model-name", "default"},
    {"--disaggregation-mode MODE",
     "prefill and decode run in one server. Drop the flag, and run such servers behind SGLang's router", "null"},
    {"--disaggregation-*; --encoder-*; --language-only; --decoupled-spec-*; --elastic-ep-*; --mooncake-ib-device;"
     "--num-reserved-decode-tokens; --enable-pd-role-switch; --optimistic-prefill-attempts",
     "one server does all of a request's work. Drop the flag, and run such servers behind SGLang's router"},
    {"--lora-*; --max-lora-*; --max-loras-per-batch; --max-loaded-loras; --max-host-loras; --max-device-loras;"
     "--enable-lora-overlap-loading; --device-lora-eviction-policy; --experts-shared-outer-loras; --uno-lora-path",
     kLoraRemedy},
    {"--ssl-*; --enable-ssl-refresh; --enable-http2; --http2-*",
     "the server speaks plain HTTP/1.1. Keep it on 127.0.0.1, behind a reverse proxy that adds TLS or HTTP/2"},
    {"--admin-api-key",
     "there is one key for all routes. Use --api-key, and have a reverse proxy guard /flush_cache and /abort_request"},
    {"--fastapi-root-path", "routes have no prefix. Drop the flag, and have the reverse proxy strip the prefix"},
    {"--grpc-*; --sidecar; --sidecar-args", "the server speaks only HTTP. Drop the flag, and use its HTTP routes"},
    {"--model-checksum", "only downloads are checked by hash. Drop the flag, and check local files with sha256sum"},
    {"--is-embedding; --disable-normalize-embedding; --prefill-only-disable-kv-cache; --enable-mis;"
     "--multi-item-scoring-delimiter; --dllm-*",
     "Tandem only generates text, token by token. Keep SGLang for embedding, scoring and diffusion models"},
    {"--enable-multimodal; --allowed-media-domains; --allowed-local-media-paths; --allow-local-media-files;"
     "--allow-private-media-hosts; --media-url-*; --asr-*",
     "images and audio are not supported. Drop the flag to serve text alone"},
    {"--quantize-and-serve; --modelopt-*; --torchao-config; --quantization-param-path; --rl-quant-profile",
     "weights are never requantised, and the cache finds its own scales. Drop the flag, and serve a quantised release"},
    {"--custom-weight-loader; --remote-instance-*; --modelexpress-config; --decrypted-*; --checkpoint-*;"
     "--delete-ckpt-after-loading",
     "checkpoints are only read, from a folder or the hub. Drop the flag, and name the files with --model"},
    {"--enable-memory-saver; --enable-weights-cpu-backup; --enable-draft-weights-cpu-backup; --rl-on-policy-target",
     "there are no hooks for training. Drop the flag, and restart the server to free its memory or change its weights"},
    {"--enable-return-*; --return-*; --enable-custom-logit-processor; --forward-hooks; --debug-tensor-dump-*",
     "requests cannot see or change the model's inner values. Drop the flag; logprobs and logit_bias work"},
    {"--enable-watermark; --watermark-*; --enable-strict-thinking; --constrained-json-*; --enable-double-sparsity;"
     "--ds-*; --training-free-loop",
     "it changes the answers in a way that Tandem does not. Drop the flag to take the model's own answers"},
    {"--stream-output; --incremental-streaming-output",
     "/generate streams the whole text so far. Drop the flag, and stream from /v1/completions for the new text alone"},
    {"--stream-response-default-include-usage", "drop the flag, and have requests set stream_options.include_usage"},
    {"--hf-chat-template-name; --trust-request-chat-template",
     "a server has one chat template. Drop the flag, and give the template's file to --chat-template"},
    {"--skip-tokenizer-init", "the tokenizer is always loaded. Drop the flag; /generate takes input_ids all the same"},
    {"--enable-streaming-session", "there are no sessions. Drop the flag; the prefix cache reuses earlier turns"},
    {"--completion-template", "completions are raw. Drop the flag, and put the model's markers into the prompt"},
    {"--tool-server", "the server runs no tools. Drop the flag, and have the client run the calls that it gets"},
    {"--kv-events-config; --load-publish-endpoint",
     "no events are published. Drop the flag, and use the router's cache_aware policy, which needs none"},
    {"--max-running-requests-cap", "use --max-running-requests instead"},
});

std::vector<std::string_view> entries_of(std::string_view list) {
  std::vector<std::string_view> entries;
  for (const auto part : std::views::split(list, ';')) {
    const std::string_view entry(part.begin(), part.end());
    entries.push_back(entry.substr(entry.starts_with(' ') ? 1 : 0));
  }
  return entries;
}

void add_idle(FlagGroup& group, std::string_view list) {
  for (const std::string_view synopsis : entries_of(list)) {
    Flag& flag = group.flags.emplace_back(synopsis);
    if (flag.is_family()) flag.value = Flag::kAnyValues;
  }
}

void add_refused(FlagGroup& group, const Refusal& refusal) {
  const auto refuse = [&refusal](const FlagValue& value) {
    if (refusal.harmless.empty()) fail<UsageError>("{:.100}: {}", value.flag(), refusal.remedy);
    if (std::ranges::count(entries_of(refusal.harmless), value.text()) == 0)
      fail<UsageError>("{} {:.100}: {}", value.flag(), value.text(), refusal.remedy);
  };
  for (const std::string_view synopsis : entries_of(refusal.flags)) {
    Flag& flag = group.flags.emplace_back(synopsis, "", refuse);
    if (flag.value.empty()) flag.value = Flag::kAnyValues;
  }
}

}  // namespace

std::vector<FlagGroup> sglang_flags() {
  // Checked all the same, so that a line which is taken now still is once these do something.
  const auto count = [](const FlagValue& v) { std::ignore = v.integer(0); };
  const auto strategy = [](const FlagValue& v) {
    std::ignore = v.choice({"uniform", "front-loading", "random", "frequency"});
  };
  FlagGroup common{"Taken from SGLang and KTransformers with no effect, as are their other flags for tuning",
                   {
                       {"--kt-expert-placement-strategy STRATEGY", "", strategy},
                       {"--kt-gpu-prefill-token-threshold TOKENS", "", count},
                       {"--kt-max-deferred-experts-per-token N", "", count},
                       {"--max-prefill-tokens TOKENS", "", [](const FlagValue& v) { std::ignore = v.size(); }},
                       {"--cuda-graph-bs N...", "", [](const FlagValue& v) { std::ignore = v.integers(1); }},
                       {"--cuda-graph-max-bs N", "", count},
                       {"--speculative-eagle-topk N", "", count},
                       {"--ep-size, --expert-parallel-size, --ep N", "", count},
                       {"--page-size N", "", count},
                   },
                   Listing::kNames};
  add_idle(common, kCommonTuning);
  FlagGroup refused{
      "Refused with what to do instead, as are the others that change answers, replies or access", {}, Listing::kNames};
  add_refused(refused, kCommonRefusal);
  FlagGroup rare{"", {}, Listing::kNone};
  for (const Refusal& refusal : kRareRefusals) add_refused(rare, refusal);
  for (const std::string_view list : kRareTuning) add_idle(rare, list);
  return {std::move(common), std::move(refused), std::move(rare)};
}

}  // namespace tandem
