#include "tools/plan/planning.h"

#include <algorithm>
#include <iterator>

#include "base/error.h"
#include "checkpoint/dummy.h"
#include "checkpoint/model_files.h"
#include "engine/startup/checkpoint_checks.h"
#include "hub/hub.h"
#include "tools/plan/plan_report.h"

namespace tandem {
namespace {

// Real headers where they can be had, and else what the config implies, with a note that says so.
ModelSources open_subject(EngineOptions& engine, const PlanSubject& subject, std::vector<std::string>& notes) {
  const auto headers_or_null = [&](const std::string& model, const HubOptions& hub,
                                   const char* instead) -> std::unique_ptr<Checkpoint> {
    try {
      return open_headers(model, hub);
    } catch (const Error& error) {
      notes.push_back(fmt::format("{}: {}", instead, error.what()));
      return nullptr;
    }
  };
  const bool config_alone = subject.model.ends_with(".json") && std::filesystem::is_regular_file(subject.model);
  if (!config_alone) engine.model_path = resolve_model(subject.model, ModelFiles::kConfig, subject.model_hub).path;
  ModelSources sources{config_alone ? text_model_config(Config::load(subject.model)) : open_config(engine)};
  if (!config_alone && !engine.dummy_weights)
    sources.weights = headers_or_null(subject.model, subject.model_hub, "Sizes come from the config alone");
  if (!sources.weights) sources.weights = make_dummy_checkpoint();
  if (!subject.experts || subject.experts == subject.model || engine.dummy_weights) return sources;

  const bool converted = converted_bits(engine) != 0;
  sources.experts = headers_or_null(
      *subject.experts, subject.experts_hub,
      converted ? "The experts' size follows --kt-method" : "The experts are counted as the model's own");
  if (!sources.experts && converted) sources.experts = make_dummy_checkpoint();
  if (!sources.experts) engine.expert_method.reset();
  return sources;
}

// Also makes the checks that `serve` starts with.
Shapes shapes_of(const EngineOptions& engine, const ModelSources& sources) {
  const DeclaredModel whole(engine, sources, std::vector<Workers>(1));
  whole.check(engine);
  Shapes shapes{{Format::kInt4Rows, Matrix::shaped(Format::kInt4Rows, 0, 4096)}};  // for the advice on smaller experts
  const auto keep_largest = [&](const Matrix& matrix) {
    if (Matrix& kept = shapes[matrix.format]; matrix.bytes() > kept.bytes()) kept = matrix;
  };
  for_each_product(whole.by_rank().front(), [&](const Matrix& matrix, bool /*is_lm_head*/) { keep_largest(matrix); });
  for_each_expert_layer(whole, [&](const ExpertStore& store, int layer) {
    const ExpertSource& expert = store.layer(layer).experts[0];
    for (const MatrixSource* part : {&expert.gate, &expert.up, &expert.down}) keep_largest(part->shape());
  });
  return shapes;
}

}  // namespace

void run_plan(EngineOptions engine, const PlanSubject& subject, const PlanOptions& options) {
  std::vector<std::string> notes;
  ModelSources sources = open_subject(engine, subject, notes);
  const MachineFigures machine = survey_machine(options.machine, engine, shapes_of(engine, sources));
  if (!machine.gpu && engine.device != DeviceChoice::kCpu)
    notes.push_back(fmt::format("No GPU is used: {}. --gpu-memory describes one", gpu_obstacle().value_or("")));
  const Forecaster forecaster(engine, sources, machine);
  const Forecast forecast = forecaster.on(machine);
  if (!forecast.refusal)
    std::ranges::move(lowered_limits(engine, forecast.plan, forecast.step_tokens), std::back_inserter(notes));
  if (forecast.plan.experts_turned_away > 0)
    notes.push_back(
        fmt::format("{} of the experts that were asked for do not fit on the GPU", forecast.plan.experts_turned_away));
  const PlanReport report{
      subject.model, forecaster, machine, forecast, find_changes(engine, sources, machine, forecaster, forecast),
      notes};
  fmt::print("{}", options.json ? plan_as_json(report) : plan_as_text(report));
}

}  // namespace tandem
