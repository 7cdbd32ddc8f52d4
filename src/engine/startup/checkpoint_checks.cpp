#include "engine/startup/checkpoint_checks.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/layer_names.h"
#include "models/config_checks.h"
#include "models/leftovers.h"
#include "models/model_config.h"
#include "models/mtp.h"
#include "models/quantization.h"
#include "models/registry.h"

namespace tandem {
namespace {

using Names = std::set<std::string>;

std::string upper_case(std::string name) {
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::toupper(c); });
  return name;
}

void check_expert_method(const EngineOptions& options, const ModelParts& parts) {
  const Checkpoint& checkpoint = *parts.expert_checkpoint;
  if (parts.experts.layer_count() == 0) return;
  Names methods;
  for (int layer = 0; layer < parts.experts.model_layers(); ++layer)
    methods.insert(parts.experts.layer(layer).experts[0].gate.method);
  // Converted files do not say which kernel they were packed for. Their users' default is AMXINT4.
  if (!options.expert_method && checkpoint.container() != Container::kConverted) return;
  const std::string given = options.expert_method.value_or("AMXINT4");
  const std::string method = upper_case(given);
  const bool nothing_to_contradict = checkpoint.container() == Container::kDummy && method == "LLAMAFILE";
  if (methods.contains(method) || (method == "FP8" && methods.contains("FP8_PERCHANNEL")) || nothing_to_contradict)
    return;
  fail("--kt-method {} contradicts {}, whose experts are {} ({}); pass --kt-method {}", given, checkpoint.location(),
       fmt::join(methods, " and "), parts.experts.layer(0).experts[0].gate.tensor->name, *methods.begin());
}

void check_quantization(const std::string& given, const Config& config, const ModelParts& parts) {
  Names formats;
  for (const Format format : parts.experts.formats()) formats.insert(name_of(format));
  for (const Matrix& matrix : parts.weights.matrices()) formats.insert(name_of(matrix.format));
  Names accepted = formats;
  // The model's own experts may be replaced by others.
  accepted.insert({name_of(read_storage(config, {}).format),
                   upper_case(config.section("quantization_config").text("quant_method", ""))});
  if (accepted.contains("NVFP4")) accepted.insert({"MODELOPT", "MODELOPT_FP4", "MODELOPT_MIXED"});
  if (accepted.contains("FP8")) accepted.insert({"MODELOPT", "MODELOPT_FP8", "MODELOPT_MIXED", "W8A8_FP8"});
  if (parts.weights.checkpoint().container() == Container::kGguf) accepted.insert("GGUF");
  if (accepted.contains(upper_case(given))) return;
  fail("--quantization {} contradicts the weights, which are {} and are never requantised; leave the flag out", given,
       fmt::join(formats, " and "));
}

int layer_count_of(const Config& config) { return config.integer("num_hidden_layers", 1, kMaxLayers); }

// A draft layer's own tensors mark it as one, and the draft head may have used those.
Leftovers leftovers_of(const Config& config, const Checkpoint& checkpoint, std::vector<std::string> unused) {
  const std::string marker = appended_mtp(config).embedding_norm + ".weight";
  if (checkpoint.contains(marker)) unused.push_back(checkpoint.stored_name(marker));
  return {config, unused};
}

// A model that lacks its last layers still writes fluent text.
void require_cut_on_purpose(const Config& config, const Checkpoint& checkpoint, const std::string& tensor) {
  if (overrides_in(config).has("num_hidden_layers")) return;
  fail(
      "{} holds tensor {:.200}, but the config counts only {} layers; use the config that came with it, or run a part "
      "of the model with --json-model-override-args '{{\"num_hidden_layers\": {}}}'",
      checkpoint.location(), tensor, layer_count_of(config), layer_count_of(config));
}

// Of --kt-weight-path, only the routed experts count. A scale or bias that nothing reads would leave them wrong.
void check_expert_leftovers(const Config& config, const ModelParts& parts) {
  const Checkpoint& checkpoint = *parts.expert_checkpoint;
  const std::vector<std::string> unused = checkpoint.unused();
  const Leftovers leftovers = leftovers_of(config, checkpoint, unused);
  // Converted experts come without the tensors that mark a draft layer.
  const int with_drafts = layer_count_of(config) + config.integer("num_nextn_predict_layers", 0, kMaxLayers, 0);
  for (const std::string& tensor : unused) {
    const Leftover kind = leftovers.judge(tensor);
    if (kind == Leftover::kBeyondLastLayer && layer_of_tensor(tensor) >= with_drafts)
      require_cut_on_purpose(config, checkpoint, tensor);
    const bool for_training = tensor.find("_bwd_exps.") != std::string::npos;
    const bool is_routed = parts.experts.owns_tensor(tensor) && tensor.find(".router.") == std::string::npos;
    if (is_routed && !for_training && kind == Leftover::kUnknown) {
      fail("{} holds tensor {}, which has no place among this model's experts; check --kt-weight-path",
           checkpoint.location(), tensor);
    }
  }
}

}  // namespace

int converted_bits(const EngineOptions& options) {
  const std::string method = upper_case(options.expert_method.value_or(""));
  for (const char* refused : {"MOE_INT4", "MOE_INT8", "GPTQ_INT4", "SYCL_GPTQ_INT4", "MXFP8"}) {
    if (method == refused) {
      fail(
          "--kt-method {} names a format that Tandem does not read; use the model's own weights, AMXINT4, AMXINT8 or "
          "GGUF",
          method);
    }
  }
  if (method == "AMXINT4") return 4;
  return method == "AMXINT8" ? 8 : 0;
}

void check_declared_formats(const EngineOptions& options, const Config& config, const ModelParts& parts) {
  check_expert_method(options, parts);
  if (options.quantization) check_quantization(*options.quantization, config, parts);
}

void check_leftovers(const Config& config, const ModelParts& parts, bool has_draft_head) {
  const Checkpoint& checkpoint = parts.weights.checkpoint();
  const bool experts_elsewhere = parts.expert_checkpoint != &checkpoint;
  const std::vector<std::string> unused = checkpoint.unused();
  const Leftovers leftovers = leftovers_of(config, checkpoint, unused);
  int drafts = 0;
  int vision = 0;
  int beyond = 0;
  for (const std::string& tensor : unused) {
    const Leftover kind = leftovers.judge(tensor);
    drafts += kind == Leftover::kDraft ? 1 : 0;
    vision += kind == Leftover::kVision ? 1 : 0;
    beyond += kind == Leftover::kBeyondLastLayer ? 1 : 0;
    if (kind == Leftover::kBeyondLastLayer) require_cut_on_purpose(config, checkpoint, tensor);
    if (kind == Leftover::kUnknown && !(experts_elsewhere && parts.experts.owns_tensor(tensor))) {
      fail("{} holds tensor {}, which has no place in a {} with this config.json; use the config that came with it",
           checkpoint.location(), tensor, architecture_of(config));
    }
  }
  if (drafts > 0 && !has_draft_head) log::info("Skipping {} draft (mtp) tensors", drafts);
  if (vision > 0) log::info("Skipping {} vision tensors: only text is served", vision);
  if (beyond > 0) {
    log::warning("Skipping {} tensors of the layers after the first {}, as --json-model-override-args asks", beyond,
                 layer_count_of(config));
  }
  if (experts_elsewhere) check_expert_leftovers(config, parts);
}

}  // namespace tandem
