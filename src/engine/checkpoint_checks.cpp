#include "engine/checkpoint_checks.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "models/leftovers.h"
#include "models/quantization.h"

namespace tandem {
namespace {

using Names = std::set<std::string>;

std::string upper_case(std::string name) {
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::toupper(c); });
  return name;
}

void check_expert_method(const EngineOptions& options, const ModelParts& parts) {
  const Checkpoint& checkpoint = parts.expert_checkpoint;
  if (parts.experts.layer_count() == 0) return;
  Names methods;
  for (int layer = 0; layer < parts.experts.layer_count(); ++layer)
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
  if (accepted.contains("NVFP4")) accepted.insert({"MODELOPT", "MODELOPT_FP4"});
  if (accepted.contains("FP8")) accepted.insert({"MODELOPT", "MODELOPT_FP8", "W8A8_FP8"});
  if (parts.weights.checkpoint().container() == Container::kGguf) accepted.insert("GGUF");
  if (accepted.contains(upper_case(given))) return;
  fail("--quantization {} contradicts the weights, which are {} and are never requantised; leave the flag out", given,
       fmt::join(formats, " and "));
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

void check_leftovers(const Checkpoint& checkpoint, const Config& config, const ModelParts& parts) {
  const bool experts_elsewhere = &parts.expert_checkpoint != &checkpoint;
  int drafts = 0;
  int beyond = 0;
  for (const std::string& tensor : checkpoint.unused()) {
    const Leftover kind = judge_leftover(config, tensor);
    drafts += kind == Leftover::kDraft ? 1 : 0;
    beyond += kind == Leftover::kBeyondLastLayer ? 1 : 0;
    if (kind == Leftover::kUnknown && !(experts_elsewhere && parts.experts.owns_tensor(tensor))) {
      fail("{} holds tensor {}, which has no place in a {} with this config.json; use the config that came with it",
           checkpoint.location(), tensor, architecture_of(config));
    }
  }
  if (drafts > 0) log::info("Skipping {} draft (mtp) tensors: speculative decoding is not supported", drafts);
  if (beyond > 0) log::warning("Skipping {} tensors of layers beyond those that config.json counts", beyond);
  if (!experts_elsewhere) return;

  // A scale or bias that nothing reads would leave the experts wrong.
  for (const std::string& tensor : parts.expert_checkpoint.unused()) {
    const bool for_training = tensor.find("_bwd_exps.") != std::string::npos;
    const bool is_routed = parts.experts.owns_tensor(tensor) && tensor.find(".router.") == std::string::npos;
    if (is_routed && !for_training && judge_leftover(config, tensor) == Leftover::kUnknown) {
      fail("{} holds tensor {}, which has no place among this model's experts; check --kt-weight-path",
           parts.expert_checkpoint.location(), tensor);
    }
  }
}

}  // namespace tandem
