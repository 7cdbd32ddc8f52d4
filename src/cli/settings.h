#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/log.h"
#include "engine/options.h"
#include "hub/options.h"
#include "tools/bench/bench.h"
#include "tools/plan/planning.h"
#include "tools/verify/verify.h"

namespace tandem {

enum class Command : uint8_t { kServe, kBench, kPlan, kVerify };

// A command line, parsed. Nothing in it has been checked against files or hardware.
struct Settings {
  bool help = false;
  std::optional<std::string> config_file;
  log::Level log_level = log::Level::kInfo;

  // Each is a path or a repo id.
  std::optional<std::string> model;
  std::optional<std::string> tokenizer;
  std::optional<std::string> draft_model;
  bool lacks_drafter = false;  // that --speculative-algorithm names
  std::optional<std::string> expert_weights;
  HubOptions hub;  // the revision is the model's

  EngineOptions engine;  // but for its paths
  std::optional<int> thread_pools;
  std::optional<std::string> kv_cache_dtype;

  std::string host = "127.0.0.1";
  uint16_t port = 30000;
  std::optional<std::string> served_name;
  std::optional<std::string> api_key;
  std::optional<std::string> chat_template;
  std::optional<int> max_queued;
  bool model_sampling_defaults = true;
  bool auto_truncate = false;
  std::vector<std::string> origins;
  std::vector<std::string> hosts;  // in lower case: name, name:port, [IPv6], [IPv6]:port or *
  std::string template_kwargs;     // a JSON object, or empty
  std::string preferred_sampling;  // a JSON object, or empty
  std::string reasoning_parser = "auto";
  std::string call_parser = "auto";

  BenchOptions bench;
  PlanOptions plan;
  VerifyOptions verify;

  // Of the flags that were given:
  std::vector<std::string> gpu_flags;
  std::vector<std::string> idle_flags;  // those with no effect
};

// The arguments override the file that --config names. Throws UsageError, or Error if that cannot be read.
Settings parse_settings(Command command, std::span<const std::string> arguments);

std::string flag_help(Command command);

}  // namespace tandem
