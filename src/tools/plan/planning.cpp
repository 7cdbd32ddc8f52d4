#include "tools/plan/planning.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <numeric>

#include "base/error.h"
#include "checkpoint/dummy.h"
#include "checkpoint/model_files.h"
#include "engine/startup/checkpoint_checks.h"
#include "hub/hub.h"
#include "models/model_config.h"
#include "tools/plan/plan_report.h"

namespace tandem {
namespace {

// A model that could be served, with the flags that hold for it.
struct Candidate {
  std::string name;
  EngineOptions engine;
  ModelSources sources;
  std::vector<std::string> notes;
};

std::unique_ptr<Checkpoint> headers_or_note(const std::string& model, const HubOptions& hub, const char* instead,
                                            std::vector<std::string>& notes) try {
  return open_headers(model, hub);
} catch (const Error& error) {
  notes.push_back(fmt::format("{}: {}", instead, error.what()));
  return nullptr;
}

void open_experts(const PlanSubject& subject, Candidate& candidate) {
  auto& [name, engine, sources, notes] = candidate;
  if (!subject.experts || subject.experts == subject.model || engine.dummy_weights) return;
  const bool converted = converted_bits(engine) != 0;
  sources.experts = headers_or_note(
      *subject.experts, subject.experts_hub,
      converted ? "The experts' size follows --kt-method" : "The experts are counted as the model's own", notes);
  if (!sources.experts && converted) sources.experts = make_dummy_checkpoint();
  if (!sources.experts) engine.expert_method.reset();
}

// Real headers where they can be had, and else what the config implies, with a note that says so.
Candidate open_subject(EngineOptions engine, const PlanSubject& subject) {
  const bool config_alone = subject.model.ends_with(".json") && std::filesystem::is_regular_file(subject.model);
  if (!config_alone) engine.model_path = resolve_model(subject.model, ModelFiles::kConfig, subject.model_hub).path;
  Candidate candidate{
      subject.model, engine, {config_alone ? text_model_config(Config::load(subject.model)) : open_config(engine)}};
  std::unique_ptr<Checkpoint>& weights = candidate.sources.weights;
  if (!config_alone && !engine.dummy_weights)
    weights = headers_or_note(subject.model, subject.model_hub, "Sizes come from the config alone", candidate.notes);
  if (!weights) weights = make_dummy_checkpoint();
  open_experts(subject, candidate);
  return candidate;
}

Candidate open_offer(const EngineOptions& engine, const PlanSubject& subject, GgufOffer& offer) {
  if (!offer.headers) fail("{}", offer.problem);
  Candidate candidate{offer.model, engine, {read_model_config(*offer.headers)}};
  candidate.sources.weights = engine.dummy_weights ? make_dummy_checkpoint() : std::move(offer.headers);
  open_experts(subject, candidate);
  return candidate;
}

double count_weights(const Gguf& gguf) {
  double weights = 0;
  for (const std::string& name : gguf.names()) {
    const std::vector<int64_t>& shape = gguf.stored(name)->shape;
    weights += std::reduce(shape.begin(), shape.end(), 1.0, std::multiplies<double>());
  }
  return weights;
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

void print_plan(Candidate& candidate, MachineFigures machine, const PlanOptions& options,
                std::span<const VariantPlan> variants = {}) {
  auto& [name, engine, sources, notes] = candidate;
  if (!machine.gpu && engine.device != DeviceChoice::kCpu)
    notes.push_back(fmt::format("No GPU is used: {}. --gpu-memory describes one", gpu_obstacle().value_or("")));
  const Forecaster forecaster(engine, sources, machine);
  if (!engine.disk_rate && forecaster.on(machine).plan.disk_expert_bytes > 0) {
    if (const std::optional<double> rate = forecaster.model().measure_disk_rate()) machine.disk_read = {*rate};
  }
  const Forecast forecast = forecaster.on(machine);
  if (!forecast.refusal)
    std::ranges::move(lowered_limits(engine, forecast.plan, forecast.step_tokens), std::back_inserter(notes));
  if (forecast.plan.experts_turned_away > 0)
    notes.push_back(
        fmt::format("{} of the experts that were asked for do not fit on the GPU", forecast.plan.experts_turned_away));
  const PlanReport report{
      name,  forecaster, machine, forecast, find_changes(engine, sources, machine, forecaster, forecast),
      notes, variants};
  fmt::print("{}", options.json ? plan_as_json(report) : plan_as_text(report));
}

// The machine is measured once, for all of their formats, so that their speeds compare.
void compare_offers(const EngineOptions& engine, const PlanSubject& subject, const PlanOptions& options,
                    std::span<GgufOffer> offers) {
  std::vector<VariantPlan> variants;
  std::map<size_t, Candidate> candidates;  // by the variant's index
  Shapes shapes;
  for (GgufOffer& offer : offers) {
    VariantPlan& variant = variants.emplace_back(VariantPlan{offer.model, offer.bytes});
    try {
      if (offer.headers) variant.bits_per_weight = 8 * static_cast<double>(offer.bytes) / count_weights(*offer.headers);
      Candidate candidate = open_offer(engine, subject, offer);
      shapes.merge(shapes_of(candidate.engine, candidate.sources));
      candidates.emplace(variants.size() - 1, std::move(candidate));
    } catch (const Error& error) {
      variant.problem = error.what();
    }
  }
  if (candidates.empty()) fail("{}", variants.front().problem.value_or(""));
  const MachineFigures machine = survey_machine(options.machine, engine, shapes);
  for (const auto& [index, candidate] : candidates)
    variants[index].forecast = Forecaster(candidate.engine, candidate.sources, machine).on(machine);
  print_plan(candidates.at(best_variant(variants)), machine, options, variants);
}

}  // namespace

void run_plan(const EngineOptions& engine, const PlanSubject& subject, const PlanOptions& options) {
  std::vector<GgufOffer> offers = survey_ggufs(subject.model, subject.model_hub);
  if (offers.size() > 1) return compare_offers(engine, subject, options, offers);
  Candidate candidate = offers.empty() ? open_subject(engine, subject) : open_offer(engine, subject, offers.front());
  print_plan(candidate, survey_machine(options.machine, engine, shapes_of(candidate.engine, candidate.sources)),
             options);
}

}  // namespace tandem
