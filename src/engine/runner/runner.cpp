#include "engine/runner/runner.h"

#include <algorithm>
#include <array>

#include "base/error.h"

namespace tandem {
namespace {

int logits_stride(const StepLimits& limits) { return round_up(limits.vocabulary, 16); }

size_t bytes_of(Rows rows) { return sizeof(float) * rows.count * rows.stride; }

size_t parked_bytes_of(const Workspace& workspace, const StepLimits& limits) {
  size_t bytes = 0;
  for (const Rows rows : workspace.carried(std::min(limits.tokens, kSharedStepTokens))) bytes += bytes_of(rows);
  return bytes;
}

}  // namespace

Stops::Stops(const Batch& batch, int ranks)
    : between_layers(
          [&batch] { return (batch.unwanted && batch.unwanted()) || (batch.should_pause && batch.should_pause()); },
          ranks),
      between_draws(batch.unwanted, ranks) {}

Runner::Runner(const Pass& pass, const Model& model, ModelParts& parts, const StepLimits& limits,
               const MemoryPlan& plan)
    : pass_(pass),
      model_expert_layers_(parts.experts.model_layers()),
      backend_(pass.backend),
      model_(model),
      limits_(limits),
      context_length_(plan.context_length),
      pages_per_slot_(ceil_div(plan.context_length, kPageTokens)),
      prefixes_(backend_, parts.state, plan.prefixes),
      gpu_pool_(backend_, parts, plan, limits.tokens, pass.experts.cache()),
      ngram_tables_(parts.ngram_tables),
      staged_tokens_{backend_.allocate_mapped(sizeof(StepToken) * limits.tokens)},
      staged_page_table_{backend_.allocate_mapped(sizeof(int32_t) * pages_per_slot_ * plan.slots)},
      staged_draw_rows_{backend_.allocate_mapped(sizeof(int32_t) * limits.tokens)},
      staged_source_rows_{backend_.allocate_mapped(sizeof(int32_t) * limits.tokens)},
      specs_{backend_.allocate_mapped(sizeof(SampleSpec) * limits.tokens)},
      samples_{backend_.allocate_mapped(sizeof(Sample) * limits.tokens)},
      tokens_{backend_.allocate(sizeof(StepToken) * limits.tokens)},
      page_table_{backend_.allocate(sizeof(int32_t) * pages_per_slot_ * plan.slots)},
      draw_rows_{backend_.allocate(sizeof(int32_t) * limits.tokens)},
      source_rows_{backend_.allocate(sizeof(int32_t) * limits.tokens)},
      drawn_states_{backend_.allocate(sizeof(float) * limits.sampled_rows * limits.hidden)},
      logits_{backend_.allocate(sizeof(float) * limits.sampled_rows * logits_stride(limits))},
      carried_(parts.workspace.carried(std::min(limits.tokens, kSharedStepTokens))),
      parked_(backend_.allocate(parked_bytes_of(parts.workspace, limits))) {}

size_t Runner::device_bytes(const Workspace& workspace, const StepLimits& limits) {
  constexpr size_t kTables = size_t{16} << 20;
  return sizeof(float) * limits.sampled_rows * (limits.hidden + logits_stride(limits)) +
         parked_bytes_of(workspace, limits) + kTables;
}

void Runner::record_anew() { ++generation_; }

void Runner::prepare(const Batch& batch, SplitChoice choice) {
  const StepShape shape(batch);
  gpu_pool_.claim(batch);
  Step& step = pass_.step = stage_tokens(batch);
  kind_ = batch.kind;
  const bool of_draft_head = kind_ != PassKind::kModel;
  std::ranges::copy(batch.source_rows, staged_source_rows_.get());
  for (NgramTable& table : ngram_tables_) {
    if (!of_draft_head && (!batch.resumes || table.layer() > next_layer_)) table.start_reading(batch.segments);
  }
  stage_draws(batch, 0, shape.draws);
  prefixes_.begin_step(batch.moves, batch.segments, step);
  const int first_expert_layer = batch.resumes ? next_expert_layer_ : 0;
  pass_.experts.begin_step(shape.experts, choice, of_draft_head ? model_expert_layers_ : first_expert_layer);
  splits_ = shape.experts.splits();
  recording_key_.reset();
  if (!shape.repeatable) return;
  // With or without a graph, so that the results are the same.
  step.repeatable = true;
  step.position_limit = context_length_;
  if (!shape.is_common() && seen_shapes_.insert(shape.key()).second) return;
  recording_key_ = generation_ << 32 | (shape.key() * SplitChoice::kCount + choice.index());
  backend_.prepare_repeatable(*recording_key_, [&] { issue_whole_step(shape.draws); });
}

void Runner::run(const Batch& batch, Stops& stops) {
  paused_ = false;
  const auto issue = [&] { issue_whole_step(static_cast<int>(batch.draws.size())); };
  const auto update_cache = [&] { pass_.experts.update_cache(); };
  if (recording_key_) {
    backend_.run_repeatable(*recording_key_, issue, update_cache);
  } else if (splits_ || kind_ != PassKind::kModel) {
    backend_.run([&] {
      issue();
      update_cache();
    });
  } else {
    run_layers(batch, stops);
  }
  pass_.experts.end_step();
  if (!paused_) prefixes_.end_step(batch.segments);
}

// The host could issue many layers before the GPU has run one, and would then decide too early that none need pause.
// So it waits for each layer of a large step.
void Runner::run_layers(const Batch& batch, Stops& stops) {
  const Step& step = pass_.step;
  const int layers_at_once = step.count > kSharedStepTokens ? 1 : model_.layers();
  const int first = batch.resumes ? next_layer_ : 0;
  for (int layer = first; layer < model_.layers() && !paused_;) {
    backend_.run([&] {
      if (layer == first) issue_start(batch.resumes);
      for (const int end = std::min(layer + layers_at_once, model_.layers()); layer < end && !paused_;) {
        model_.run_layer(pass_, layer++);
        paused_ = layer < model_.layers() && stops.between_layers.stops(pass_.rank);
      }
      if (layer == model_.layers())
        issue_draws(model_.finish(pass_), static_cast<int>(batch.draws.size()), &stops.between_draws);
      if (!paused_) return;
      next_layer_ = layer;
      next_expert_layer_ = pass_.experts.next_layer();
      copy_carried(/*parks=*/true);
    });
  }
}

void Runner::draw(const Batch& batch) {
  const int draws = static_cast<int>(batch.draws.size());
  ensure(!batch.lacks_masks && draws <= limits_.sampled_rows, "a batch's masks and logits are all there");
  stage_draws(batch, 0, draws);
  backend_.run([&] { backend_.sample(logits(draws), specs_.get(), samples_.get()); });
}

const Sample& Runner::redraw(const Batch& batch, int index) {
  ensure(!batch.lacks_masks && std::ssize(batch.draws) <= limits_.sampled_rows, "a batch's logits are all there");
  stage_draws(batch, index, 1);
  backend_.run(
      [&] { backend_.sample(logits(index + 1).rows(index, 1), specs_.get() + index, samples_.get() + index); });
  return samples_.get()[index];
}

Rows Runner::logits(int rows) const { return {logits_.get(), rows, limits_.vocabulary, logits_stride(limits_)}; }

Step Runner::stage_tokens(const Batch& batch) {
  Step step{.tokens = tokens_.get(), .page_table = page_table_.get(), .pages_per_slot = pages_per_slot_};
  segments_.clear();
  for (const Segment& segment : batch.segments) {
    const int count = static_cast<int>(segment.tokens.size());
    segments_.push_back({count, segment.slot, segment.position});
    ensure(step.count + count <= limits_.tokens && segment.position + count <= context_length_,
           "a batch fits the plan");
    for (int i = 0; i < count; ++i) {
      staged_tokens_.get()[step.count++] = {segment.tokens[i],
                                            segment.position + i,
                                            segment.slot,
                                            i,
                                            count - 1 - i,
                                            static_cast<int16_t>(segment.tentative),
                                            static_cast<int16_t>(segment.unsettled)};
    }
    step.position_limit = std::max(step.position_limit, segment.position + count);
    stage_pages(segment);
  }
  step.segments = segments_.data();
  step.segment_count = static_cast<int>(segments_.size());
  return step;
}

// The staged table mirrors the back end's, so most steps copy nothing.
void Runner::stage_pages(const Segment& segment) {
  const size_t row = static_cast<size_t>(segment.slot) * pages_per_slot_;
  int32_t* staged = staged_page_table_.get() + row;
  const size_t same = std::mismatch(segment.pages.begin(), segment.pages.end(), staged).second - staged;
  if (same == segment.pages.size()) return;
  std::ranges::copy(segment.pages.subspan(same), staged + same);
  copy_in(page_table_.get() + row + same, staged + same, segment.pages.subspan(same).size_bytes());
}

void Runner::stage_draws(const Batch& batch, int first, int count) {
  size_t bytes = 0;
  for (const Draw& draw : std::span(batch.draws).subspan(first, count))
    bytes += std::span(draw.edits).size_bytes() + draw.allowed.size_bytes();
  if (bytes > edits_and_masks_bytes_) {
    edits_and_masks_bytes_ = 2 * bytes + 16384;
    edits_and_masks_ = backend_.allocate_mapped(edits_and_masks_bytes_);
  }
  std::byte* next = edits_and_masks_.get();
  const auto stage = [&]<class T>(std::span<const T> values) {
    auto* staged = reinterpret_cast<T*>(next);
    next = reinterpret_cast<std::byte*>(std::ranges::copy(values, staged).out);
    return values.empty() ? nullptr : staged;
  };
  for (int i = first; i < first + count; ++i) {
    const Draw& draw = batch.draws[i];
    staged_draw_rows_.get()[i] = draw.row;
    // A recorded step always samples, and scoring a given token is the least that it can do.
    SampleSpec& spec = specs_.get()[i] = batch.lacks_masks ? SampleSpec{.given_token = 0} : draw.spec;
    if (batch.lacks_masks) continue;
    spec.edits = stage(std::span(draw.edits));
    spec.edit_count = static_cast<int32_t>(draw.edits.size());
    spec.allowed = stage(draw.allowed);
  }
}

void Runner::copy_in(void* destination, const void* staged, size_t bytes) {
  const Copy copy{destination, staged, bytes};
  backend_.copy_words({&copy, 1});
}

void Runner::copy_carried(bool parks) {
  std::byte* parked = parked_.get();
  for (const Rows rows : carried_) {
    auto* live = reinterpret_cast<std::byte*>(rows.data);
    backend_.copy(parks ? parked : live, parks ? live : parked, bytes_of(rows));
    parked += bytes_of(rows);
  }
}

// A block pass leaves its logits in the first rows, so a Markov pass takes the last.
void Runner::issue_head_pass(int draws) {
  const DraftHead& head = *model_.draft_head();
  const int rows = pass_.step.count;
  backend_.copy_words(std::array<Copy, 2>{{{tokens_.get(), staged_tokens_.get(), sizeof(StepToken) * rows},
                                           {source_rows_.get(), staged_source_rows_.get(), sizeof(int32_t) * rows}}});
  if (kind_ != PassKind::kMarkov) {
    const Rows states = head.run(pass_, kind_, source_rows_.get(), draws > 0);
    return kind_ == PassKind::kBlock ? head.vocabulary().score(pass_, states, logits(rows))
                                     : issue_draws(states, draws, nullptr);
  }
  if (pass_.rank != 0) return;
  const Rows all = logits(limits_.sampled_rows);
  const Rows own = all.rows(all.count - rows, rows);
  head.score_transitions(pass_, own);
  backend_.gather_and_add(all, source_rows_.get(), own);
  backend_.sample(own, specs_.get(), samples_.get());
}

void Runner::issue_whole_step(int draws) {
  if (kind_ != PassKind::kModel) return issue_head_pass(draws);
  issue_start(false);
  for (int layer = 0; layer < model_.layers(); ++layer) model_.run_layer(pass_, layer);
  issue_draws(model_.finish(pass_), draws, nullptr);
}

void Runner::issue_start(bool resumes) {
  const Step& step = pass_.step;
  copy_in(tokens_.get(), staged_tokens_.get(), sizeof(StepToken) * step.count);
  if (resumes) {
    copy_carried(/*parks=*/false);
  } else {
    model_.embed(pass_);
  }
}

void Runner::issue_draws(Rows states, int draws, JointStop* stop) {
  const Step& step = pass_.step;
  const bool every_row = draws == step.count;
  if (!every_row && draws > 0) copy_in(draw_rows_.get(), staged_draw_rows_.get(), sizeof(int32_t) * draws);
  for (int first = 0; first < draws && (stop == nullptr || !stop->stops(pass_.rank)); first += limits_.sampled_rows) {
    const int count = std::min(limits_.sampled_rows, draws - first);
    const Rows drawn =
        every_row ? states.rows(first, count) : Rows{drawn_states_.get(), count, states.width, states.width};
    if (!every_row) backend_.gather(states, draw_rows_.get() + first, drawn);
    (kind_ == PassKind::kModel ? model_.vocabulary() : model_.draft_head()->vocabulary())
        .score(pass_, drawn, logits(count));
    if (pass_.rank == 0) backend_.sample(logits(count), specs_.get() + first, samples_.get() + first);
  }
}

}  // namespace tandem
