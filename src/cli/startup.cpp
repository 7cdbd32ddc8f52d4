#include "cli/startup.h"

#include <fmt/format.h>
#include <sys/resource.h>

#include "base/error.h"
#include "base/topology.h"
#include "checkpoint/model_files.h"
#include "engine/engine.h"

namespace tandem {

void raise_open_file_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

void review_flags(const Settings& settings) {
  if (!will_use_gpu(settings.engine) && !settings.gpu_flags.empty()) {
    log::warning("{}, so everything runs on the CPU and these GPU flags are ignored: {}",
                 settings.engine.device == DeviceChoice::kCpu ? "--device is cpu" : "There is no GPU to use",
                 fmt::join(settings.gpu_flags, " "));
  }
  if (const int nodes = static_cast<int>(usable_machine().nodes().size());
      settings.engine.numa_nodes.empty() && settings.thread_pools.value_or(nodes) != nodes) {
    log::info("--kt-threadpool-count is {}, but this machine has {} NUMA node(s), so there is a pool on each of those",
              settings.thread_pools.value_or(0), nodes);
  }
  if (!settings.idle_flags.empty()) log::info("These flags have no effect: {}", fmt::join(settings.idle_flags, " "));
  if (settings.engine.fp8_cache && settings.kv_cache_dtype != "fp8_e4m3") {
    log::info("--kv-cache-dtype {} is taken as fp8_e4m3", settings.kv_cache_dtype.value_or(""));
  }
}

HubOptions model_hub(const Settings& settings) {
  if (settings.model && !settings.hub.revision.empty() && !has_revisions(*settings.model))
    log::warning("--revision has no effect, as {} is a path and not a repo id", *settings.model);
  return settings.hub;
}

HubOptions other_hub(const Settings& settings, const std::string& source) {
  return options_beside(settings.model.value_or(""), source, settings.hub);
}

ResolvedModel find_model(const Settings& settings) {
  const ModelFiles needed = settings.engine.dummy_weights ? ModelFiles::kConfig : ModelFiles::kAll;
  const HubOptions hub = model_hub(settings);
  return settings.model ? resolve_model(*settings.model, needed, hub) : resolve_default_model(needed, hub);
}

ResolvedModel find_tokenizer(const Settings& settings, const ResolvedModel& model) {
  if (!settings.tokenizer) return model;
  return resolve_model(*settings.tokenizer, ModelFiles::kTokenizer, other_hub(settings, *settings.tokenizer));
}

EngineOptions engine_options(const Settings& settings, const ResolvedModel& model) {
  EngineOptions options = settings.engine;
  options.model_path = model.path;
  if (settings.tokenizer && !has_tokenizer(model.path)) options.tokenizer_path = find_tokenizer(settings, model).path;
  if (settings.expert_weights && !options.dummy_weights) {
    const std::string& source = *settings.expert_weights;
    options.expert_path = resolve_model(source, ModelFiles::kAll, other_hub(settings, source)).path;
  }
  options.drafts = draft_options(settings, /*may_download=*/true);
  return options;
}

// A launch line whose head is not to be had still starts.
DraftOptions draft_options(const Settings& settings, bool may_download) {
  DraftOptions drafts = settings.engine.drafts;
  if (!settings.draft_model || settings.draft_model == settings.model || settings.lacks_drafter || !drafts.head ||
      settings.engine.most_drafts() == 0 || settings.engine.dummy_weights)
    return drafts;
  const std::string& source = *settings.draft_model;
  try {
    if (!may_download && has_revisions(source)) fail("a plan counts a head only from a path");
    drafts.head_path = resolve_model(source, ModelFiles::kAll, other_hub(settings, source)).path;
    drafts.insists_on_head = true;
  } catch (const Error& error) {
    log::warning("--speculative-draft-model-path has no effect: {}", error.what());
  }
  return drafts;
}

}  // namespace tandem
