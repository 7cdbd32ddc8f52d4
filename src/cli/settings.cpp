#include "cli/settings.h"

#include <algorithm>
#include <regex>

#include "base/log.h"
#include "base/printable.h"
#include "base/strings.h"
#include "cli/config_file.h"
#include "cli/other_servers_flags.h"
#include "cli/sglang_flags.h"
#include "cli/tool_flags.h"
#include "experts/split_tuner.h"
#include "hub/cache.h"

namespace tandem {
namespace {

using Value = const FlagValue&;

constexpr int kMaxRanks = 64;

log::Level read_log_level(Value value) {
  const std::string name = lower_case(value.text());
  if (name == "debug") return log::Level::kDebug;
  if (name == "info") return log::Level::kInfo;
  if (name == "warning" || name == "warn") return log::Level::kWarning;
  if (name == "error" || name == "critical") return log::Level::kError;
  value.refuse("one of debug, info, warning, error");
}

DeviceChoice read_device(Value value) {
  const std::string& name = value.choice({"auto", "cpu", "cuda"});
  if (name == "auto") return DeviceChoice::kAuto;
  return name == "cpu" ? DeviceChoice::kCpu : DeviceChoice::kCuda;
}

GpuTransport read_transport(Value value) {
  const std::string& name = value.choice({"auto", "nccl", "host"});
  if (name == "auto") return GpuTransport::kAuto;
  return name == "nccl" ? GpuTransport::kNccl : GpuTransport::kHost;
}

std::optional<int> read_chunk_size(Value value) {
  const int tokens = value.integer(-1);
  if (tokens == 0) value.refuse("a positive count, or -1");
  return tokens == -1 ? std::nullopt : std::optional(tokens);
}

std::string read_served_name(Value value) {
  if (value.text().find(':') != std::string::npos) value.refuse("a name without a colon");
  return value.name("a name");
}

// A blank key is most likely an unset shell variable, and no header can carry one with white space at its ends.
std::string read_api_key(Value value) {
  try {
    return value.name("a key");
  } catch (const UsageError&) {  // whose message would put the key into the log
    fail<UsageError>("--api-key is blank, or has a line break or a space at an end; correct it, or leave the flag out");
  }
}

std::vector<std::string> read_origins(Value value) {
  std::vector<std::string> origins = value.texts();
  for (std::string& origin : origins) {
    if (origin.ends_with('/')) origin.pop_back();
    const size_t scheme_end = origin.find("://");
    if (origin != "*" &&
        (scheme_end == std::string::npos || origin.find_first_of("/,\" \r\n", scheme_end + 3) != std::string::npos))
      value.refuse("origins like http://localhost:3000, with spaces between them, or *");
  }
  return origins;
}

std::vector<std::string> read_hosts(Value value) {
  constexpr size_t kMaxLength = 260;
  const std::regex form(R"(\*|([a-z0-9_][a-z0-9_.-]*|\[[0-9a-f:.]+\])(:[0-9]{1,5})?)");
  std::vector<std::string> hosts;
  for (const std::string& text : value.texts()) {
    hosts.push_back(lower_case(text));
    if (text.size() > kMaxLength || !std::regex_match(hosts.back(), form))
      value.refuse("names like llm.example.com or myhost:8080, with no scheme and with spaces between them, or *");
  }
  return hosts;
}

std::string read_revision(Value value) {
  if (!is_revision(value.text())) value.refuse("a branch, a tag or a commit");
  return value.text();
}

bool read_is_dummy(Value value) {
  // The last three are SGLang's other readers of the same safetensors files.
  return value.choice({"auto", "safetensors", "gguf", "dummy", "fastsafetensors", "runai_streamer", "instanttensor"}) ==
         "dummy";
}

FlagGroup general_flags(Settings& s) {
  return {"General",
          {
              {"--help, -h", "Print this text", [&](Value) { s.help = true; }},
              {"--config FILE", "A YAML file of flags, which those given here override",
               [&](Value v) {
                 if (s.config_file) fail<UsageError>("--config is given twice; put the flags into one file");
                 s.config_file = v.path();
               }},
              {"--log-level LEVEL", "debug, info (default), warning or error",
               [&](Value v) { s.log_level = read_log_level(v); }},
          }};
}

FlagGroup model_flags(Settings& s) {
  return {"Model",
          {
              {"--model-path, --model MODEL",
               "A folder, a GGUF file, org/repo, or org/repo:Q4_K_M (default: a small chat model)",
               [&](Value v) { s.model = v.path(); }},
              {"--revision REVISION", "The branch, tag or commit of the model's repository (default main)",
               [&](Value v) { s.hub.revision = read_revision(v); }},
              {"--download-dir FOLDER", "The Hugging Face cache to use (default: HF_HUB_CACHE)",
               [&](Value v) { s.hub.cache = v.path(); }},
              {"--json-model-override-args JSON", "Entries that replace those of the model's config",
               [&](Value v) { s.engine.config_overrides = v.json_object(); }},
              {"--load-format FORMAT", "auto, safetensors, gguf, or dummy for random weights from config.json alone",
               [&](Value v) { s.engine.dummy_weights = read_is_dummy(v); }},
              {"--kt-weight-path MODEL", "Where the routed experts come from (default: the model)",
               [&](Value v) { s.expert_weights = v.path(); }},
              {"--kt-method FORMAT", "The experts' format, such as MXFP4; checked against the files",
               [&](Value v) { s.engine.expert_method = v.name("a format"); }},
              {"--quantization FORMAT", "The checkpoint's format, such as fp8; checked against the files",
               [&](Value v) { s.engine.quantization = v.name("a format"); }},
              {"--enable-deterministic-inference",
               "A request that runs alone repeats bit for bit; the expert cache stays fixed",
               [&](Value) { s.engine.deterministic = true; }},
              {"--kv-cache-dtype TYPE", "Of the attention state: auto or bf16, or fp8_e4m3 for half the memory",
               [&](Value v) {
                 s.kv_cache_dtype = v.choice({"auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2", "fp4_e2m1"});
                 s.engine.fp8_cache = s.kv_cache_dtype->starts_with("fp");
               }},
          }};
}

FlagGroup cpu_flags(Settings& s) {
  return {"Device and CPU",
          {
              {"--device DEVICE", "auto (default), cpu or cuda", [&](Value v) { s.engine.device = read_device(v); }},
              {"--cpu-isa ISA", "auto (default), reference, avx2, avx512, avx512_bf16 or amx",
               [&](Value v) {
                 s.engine.cpu_isa = v.choice({"auto", "reference", "avx2", "avx512", "avx512_bf16", "amx"});
               }},
              {"--kt-cpuinfer N", "CPU worker threads, clamped to what the machine has",
               [&](Value v) { s.engine.threads = v.integer(1); }},
              {"--kt-numa-nodes NODE...",
               "A pool of workers, and a slice of each expert, on each node listed (default: all)",
               [&](Value v) { s.engine.numa_nodes = v.integers(0); }},
              {"--kt-threadpool-count N", "Checked against the nodes, which decide",
               [&](Value v) { s.thread_pools = v.integer(1); }},
              {"--ram-experts-ratio SHARE",
               "The most of the routed experts that RAM holds; the rest stay on disk (default: all that fit)",
               [&](Value v) { s.engine.ram_experts_ratio = v.number(0, 1); }},
              {"--disk-bandwidth GB/S", "For what is said of experts on disk (default: measured, or 3 without files)",
               [&](Value v) { s.engine.disk_rate = 1e9 * v.number(0.001, 1e6); }},
          }};
}

// A launch line that names a drafter which Tandem lacks still starts.
void choose_drafter(const std::string& given, Settings& settings) {
  DraftOptions& drafts = settings.engine.drafts;
  const std::string name = lower_case(given);
  drafts.head = name != "ngram";
  drafts.insists_on_head = is_among(name, "eagle nextn dspark");
  if (name == "none") drafts.most_tokens = 0;
  settings.lacks_drafter = !drafts.insists_on_head && !is_among(name, "none ngram");
  if (settings.lacks_drafter)
    log::warning("--speculative-algorithm {:.40} has no effect, as Tandem lacks that drafter", printable(given));
}

FlagGroup draft_flags(Settings& s) {
  DraftOptions& drafts = s.engine.drafts;
  return {"Drafts",
          {
              {"--speculative-algorithm NAME",
               "NONE turns drafts off, NGRAM leaves only lookups, and EAGLE, NEXTN or DSPARK loads the head if it fits "
               "at all",
               [&](Value v) { choose_drafter(v.text(), s); }},
              {"--speculative-draft-model-path, --speculative-draft-model MODEL",
               "Where the model's MTP or DSpark layers are, if not in the model: a folder, a GGUF file or org/repo",
               [&](Value v) { s.draft_model = v.path(); }},
              {"--speculative-always", "Draft as deeply as allowed, whatever that costs; for testing",
               [&](Value) { drafts.always = true; }},
              {"--speculative-num-steps N", "The most drafts in a round (default and at most 7)",
               [&](Value v) { drafts.most_tokens = std::min(drafts.most_tokens, v.integer(0)); }},
              {"--speculative-num-draft-tokens N", "The same, but counting the token before them",
               [&](Value v) { drafts.most_tokens = std::clamp(v.integer(0) - 1, 0, drafts.most_tokens); }},
          }};
}

FlagGroup gpu_flags(Settings& s) {
  return {"GPU",
          {
              {"--kt-num-gpu-experts N", "The GPU's room for routed experts, as a count for each layer",
               [&](Value v) { s.engine.gpu_experts_per_layer = v.integer(0); }},
              {"--kt-gpu-experts-ratio SHARE", "The same as a share from 0 to 1; overrides the count",
               [&](Value v) { s.engine.gpu_experts_ratio = v.number(0, 1); }},
              {"--mem-fraction-static SHARE", "The most of the GPU's memory that weights and attention state take",
               [&](Value v) { s.engine.gpu_memory_fraction = v.number(0.00001, 1); }},
              {"--tensor-parallel-size, --tp-size, --tp N", "GPUs to split the model over; with --device cpu, ranks",
               [&](Value v) { s.engine.ranks = v.integer(1, kMaxRanks); }},
              {"--collectives KIND", "How the GPUs add up their parts: auto (default), nccl, or host for through RAM",
               [&](Value v) { s.engine.transport = read_transport(v); }},
              {"--share-one-gpu", "Run every rank on the first GPU, for testing",
               [&](Value) { s.engine.share_one_gpu = true; }},
              {"--pcie-share SHARE",
               "Of the experts that the GPU lacks, the share that it fetches (default: by live timings)",
               [&](Value v) { s.engine.pcie_share = v.number(0, 1); }},
              {"--guess-depth DEPTH",
               "How far to fetch experts whose picks are only guessed, from 0 for not at all to 4 (default: by live "
               "timings)",
               [&](Value v) { s.engine.guess_depth = v.integer(0, SplitChoice::kMostDepth); }},
              {"--disable-cuda-graph, --disable-decode-cuda-graph", "Launch decode kernels one by one",
               [&](Value) { s.engine.cuda_graphs = false; }},
              {"--portable-kernels", "Use only the kernels that every supported GPU runs",
               [&](Value) { s.engine.portable_kernels = true; }},
          }};
}

FlagGroup limit_flags(Settings& s) {
  return {
      "Limits",
      {
          {"--context-length TOKENS", "The most that a prompt and its output may hold together",
           [&](Value v) { s.engine.context_length = v.size(); }},
          {"--max-total-tokens TOKENS", "Attention state for all running requests together",
           [&](Value v) { s.engine.max_total_tokens = v.size(); }},
          {"--max-running-requests N", "Sequences that run at once; the others wait",
           [&](Value v) { s.engine.max_running_requests = v.integer(1); }},
          {"--chunked-prefill-size TOKENS", "Tokens in one step; -1 leaves the choice to Tandem",
           [&](Value v) { s.engine.step_tokens = read_chunk_size(v); }},
          {"--prefill-time-slice SECONDS", "How long a long prompt runs before others get a turn (default 0.75)",
           [&](Value v) { s.engine.prefill_slice_seconds = v.number(0, 1e9); }},
          {"--disable-radix-cache", "Reuse nothing of earlier prompts", [&](Value) { s.engine.prefix_cache = false; }},
          {"--hicache-size GB", "RAM for the prefix cache (default: up to 8)",
           [&](Value v) { s.engine.prefix_ram_bytes = static_cast<size_t>(1e9 * v.number(0, 1e6)); }},
          {"--hicache-ratio RATIO", "The same as a multiple of the attention state; the size overrides it",
           [&](Value v) { s.engine.prefix_ram_ratio = v.number(0, 1e6); }},
          {"--prefix-cache-dir DIR", "Also keep prefixes in this folder, so that they outlive a restart",
           [&](Value v) { s.engine.prefix_dir = v.path(); }},
          {"--prefix-cache-disk-size GB", "The most that they take there (default 50)",
           [&](Value v) { s.engine.prefix_disk_bytes = static_cast<uint64_t>(1e9 * v.number(0, 1e6)); }},
          {"--watchdog-timeout SECONDS", "Exit if one step takes longer (default 300)",
           [&](Value v) { s.engine.watchdog_seconds = v.number(0.001, 1e9); }},
      }};
}

FlagGroup server_flags(Settings& s) {
  return {
      "Server",
      {
          {"--host ADDRESS", "Where to listen (default 127.0.0.1); ::0 is every IPv6 and IPv4 address",
           [&](Value v) {
             s.host = v.name("an address, such as 127.0.0.1 for this machine alone or 0.0.0.0 for all");
           }},
          {"--port PORT", "Default 30000; 0 picks a free one",
           [&](Value v) { s.port = static_cast<uint16_t>(v.integer(0, UINT16_MAX)); }},
          {"--api-key KEY", "Demand this bearer token on every route but /health* and /metrics",
           [&](Value v) { s.api_key = read_api_key(v); }},
          {"--max-queued-requests N", "Sequences that may wait; more get a 503 (default 16384)",
           [&](Value v) { s.max_queued = v.integer(0); }},
          {"--served-model-name NAME", "The model's id in replies (default: as given to --model)",
           [&](Value v) { s.served_name = read_served_name(v); }},
          {"--tokenizer-path MODEL", "Where the tokenizer and chat template come from (default: the model)",
           [&](Value v) { s.tokenizer = v.path(); }},
          {"--chat-template FILE|NAME",
           "A Jinja template, or the format deepseek-v4, deepseek-v4-0731 or deepseek-v3.2",
           [&](Value v) { s.chat_template = v.path(); }},
          {"--default-chat-template-kwargs JSON", "Template variables for the chats that do not set them",
           [&](Value v) { s.template_kwargs = v.json_object(); }},
          {"--preferred-sampling-params JSON", "Sampling defaults on all routes, which override the model's",
           [&](Value v) { s.preferred_sampling = v.json_object(); }},
          {"--random-seed N", "Seeds the generator from which unseeded requests draw their seeds",
           [&](Value v) { s.engine.random_seed = v.natural(); }},
          {"--sampling-defaults SOURCE", "For chats: model (default) reads generation_config.json, openai does not",
           [&](Value v) { s.model_sampling_defaults = v.choice({"model", "openai"}) == "model"; }},
          {"--allow-auto-truncate", "Cut a request that passes the context instead of refusing it",
           [&](Value) { s.auto_truncate = true; }},
          {"--reasoning-parser NAME", "In place of the one that the chat format implies, or none",
           [&](Value v) { s.reasoning_parser = v.name("a name"); }},
          {"--tool-call-parser NAME", "In place of the one that the chat format implies, or none",
           [&](Value v) { s.call_parser = v.name("a name"); }},
          {"--allowed-origins ORIGIN...", "Web pages that may call the server, such as http://localhost:3000, or *",
           [&](Value v) { s.origins = read_origins(v); }},
          {"--allowed-hosts HOST...", "Names other than localhost by which a local server with no key is reached, or *",
           [&](Value v) { s.hosts = read_hosts(v); }},
      }};
}

// Every command takes the server's flags too, so that a launch line can be planned, checked and timed as it stands.
std::vector<FlagGroup> own_flags(Command command, Settings& s) {
  std::vector groups{general_flags(s), model_flags(s), cpu_flags(s),   gpu_flags(s),
                     draft_flags(s),   limit_flags(s), server_flags(s)};
  if (command == Command::kBench) groups.insert(groups.begin(), bench_flags(s.bench));
  if (command == Command::kPlan) groups.insert(groups.begin(), plan_flags(s.plan));
  if (command == Command::kVerify) groups.insert(groups.begin(), verify_flags(s.verify));
  return groups;
}

std::vector<FlagGroup> all_flags(Command command, Settings& s) {
  std::vector<FlagGroup> groups = own_flags(command, s);
  for (FlagGroup& group : sglang_flags()) groups.push_back(std::move(group));
  return groups;
}

std::vector<std::string> apply_flags(Command command, std::span<const std::string> arguments, Settings& settings) {
  if (!arguments.empty() && !arguments.front().starts_with('-'))  // as vLLM names it
    fail<UsageError>("'{:.200}' belongs to no flag. To name the model, put --model before it", arguments.front());
  Settings typed;
  const std::vector<FlagGroup> trial = all_flags(command, typed);
  try {
    parse_flags(trial, arguments);
  } catch (const UsageError&) {
    const std::optional<std::string> explanation = explain_other_servers_flags(trial, arguments);
    if (!explanation) throw;
    fail<UsageError>("{}", *explanation);
  }
  const std::vector<FlagGroup> flags = all_flags(command, settings);
  std::vector<std::string> given;
  if (typed.config_file && !typed.help) given = apply_config_file(flags, *typed.config_file);
  for (const std::string& name : parse_flags(flags, arguments)) {
    if (std::ranges::count(given, name) == 0) given.push_back(name);
  }
  return given;
}

void check_description(const MachineDescription& machine) {
  if (!machine.gpu_memory && (machine.gpu_read || machine.upload || machine.gpu_operations || machine.capability))
    fail<UsageError>("A GPU that flags describe needs its --gpu-memory too");
  if (machine.sockets && (!machine.cores || *machine.cores % *machine.sockets != 0))
    fail<UsageError>("--sockets {0} needs --cores, for all of them together and so a multiple of {0}",
                     *machine.sockets);
}

}  // namespace

Settings parse_settings(Command command, std::span<const std::string> arguments) {
  Settings settings;
  const FlagGroup gpu = gpu_flags(settings);
  const std::vector<FlagGroup> own = own_flags(command, settings);
  const FlagGroup server = server_flags(settings);
  for (const std::string& name : apply_flags(command, arguments, settings)) {
    const bool makes_cpu_ranks = name == "--tensor-parallel-size" && settings.engine.device == DeviceChoice::kCpu;
    if (gpu.has(name) && !makes_cpu_ranks) settings.gpu_flags.push_back(name);
    const bool is_own = std::ranges::any_of(own, [&](const FlagGroup& group) { return group.has(name); });
    if (!is_own || (command != Command::kServe && server.has(name))) settings.idle_flags.push_back(name);
  }
  const size_t nodes = settings.engine.numa_nodes.size();
  if (nodes > 0 && settings.thread_pools && nodes != static_cast<size_t>(*settings.thread_pools)) {
    fail<UsageError>("--kt-threadpool-count is {}, but --kt-numa-nodes lists {}. Give one node for each pool",
                     *settings.thread_pools, nodes);
  }
  if (!settings.hub.revision.empty() && !settings.model && !settings.help)
    fail<UsageError>("--revision needs --model, to say of which repository");
  if (settings.engine.ram_experts_ratio && settings.engine.dummy_weights)
    fail<UsageError>("--ram-experts-ratio leaves experts in their files, and --load-format dummy has none; drop one");
  check_description(settings.plan.machine);
  return settings;
}

std::string flag_help(Command command) {
  Settings unused;
  std::vector<FlagGroup> groups = all_flags(command, unused);
  std::vector<std::string_view> chief{"--model-path", "--tensor-parallel-size", "--context-length", "--config"};
  if (command == Command::kServe) chief.insert(chief.begin() + 1, {"--host", "--port", "--api-key"});
  FlagGroup first{"The flags that matter most. Tandem plans the rest itself"};
  for (const std::string_view name : chief) {
    first.flags.push_back(find_flag(groups, name));
    for (FlagGroup& group : groups) std::erase_if(group.flags, [&](const Flag& flag) { return flag.names[0] == name; });
  }
  groups.insert(groups.begin(), first);
  return describe_flags(groups);
}

}  // namespace tandem
