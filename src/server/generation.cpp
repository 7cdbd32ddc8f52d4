#include "server/generation.h"

#include <algorithm>
#include <atomic>
#include <mutex>

#include "base/clock.h"
#include "base/error.h"

namespace tandem::server {
namespace {

struct Update {
  size_t sequence = 0;
  Event event;
  std::string text;
  std::optional<Ending> ending;
  double time = 0;  // of the engine's event; 0 for an abort
};

std::string too_many_logprobs() {
  return fmt::format(
      "A reply may hold {} log-probabilities, counting the alternatives of each token of each sample. "
      "Ask for fewer, or split the request",
      kMaxRequestLogprobs);
}

void fit_to_context(Completion& completion, const ServedModel& model) {
  Request& request = completion.request;
  const auto context = static_cast<size_t>(model.generator->info().context_length);
  const int wanted = completion.max_new_tokens.value_or(request.sampling.max_new_tokens);
  const size_t longest_prompt = wanted == 0 ? context : context - 1;
  if (model.auto_truncate && request.prompt.size() > longest_prompt) request.prompt.resize(longest_prompt);
  if (request.prompt.size() > longest_prompt) throw ContextOverflow({request.prompt.size(), 0, context});

  const auto room = static_cast<int>(context - request.prompt.size());
  if (wanted > room && completion.max_new_tokens && !model.auto_truncate)
    throw ContextOverflow({request.prompt.size(), static_cast<size_t>(wanted), context});
  request.sampling.max_new_tokens = std::min(wanted, room);
  if (request.score_prompt_from >= static_cast<int>(request.prompt.size())) request.score_prompt_from.reset();
}

void parse(const Update& update, Sequence& sequence) {
  AnswerParser& parser = *sequence.parser;
  const bool was_reasoning = parser.is_reasoning();
  parser.push(update.text);
  if (update.event.token && (was_reasoning || parser.is_reasoning())) ++sequence.reasoning_tokens;
  if (update.ending) parser.finish(/*ends_turn=*/std::holds_alternative<int32_t>(*update.ending));
}

size_t count_items(const Completion& completion) {
  const Request& request = completion.request;
  size_t items = request.prompt.size() + request.sampling.stop_token_ids.size() + request.sampling.logit_bias.size();
  items += request.cache_salt.size() / 4;
  for (const std::string& stop : completion.output.stop) items += stop.size();
  return items * completion.samples + (completion.grammar ? completion.grammar->tag.size() : 0);
}

}  // namespace

class Generation::Mailbox {
 public:
  Mailbox(std::function<void()> wake, bool every_token) : wake_(std::move(wake)), every_token_(every_token) {}

  [[nodiscard]] size_t logprobs() const { return logprobs_; }

  void post(Update update, size_t logprobs = 0) {
    logprobs_ += logprobs;
    const bool urgent = every_token_ || update.ending || update.event.failed();
    const std::scoped_lock lock(mutex_);
    updates_.push_back(std::move(update));
    if (urgent && wake_ && !std::exchange(woken_, true)) wake_();
  }

  std::vector<Update> take() {
    const std::scoped_lock lock(mutex_);
    woken_ = false;
    return std::exchange(updates_, {});
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    wake_ = nullptr;
  }

 private:
  std::mutex mutex_;
  std::vector<Update> updates_;
  std::function<void()> wake_;
  bool every_token_;
  bool woken_ = false;
  std::atomic<size_t> logprobs_{0};
};

// Runs between decode steps, so that a stop string ends its sequence before another token is computed.
class Generation::Sink {
 public:
  Sink(std::shared_ptr<Mailbox> mailbox, size_t sequence, Metrics& metrics, Waiting& waiting)
      : mailbox_(std::move(mailbox)),
        sequence_(sequence),
        metrics_(&metrics),
        prompt_tokens_(waiting.request.prompt.size()),
        stream_(std::move(waiting.stream)),
        keep_stop_token_(waiting.keep_stop_token),
        logprobs_per_token_(waiting.logprobs_per_token) {}

  bool operator()(Event event) {
    Update update{.sequence = sequence_, .time = monotonic_seconds()};
    const bool is_stop_token = event.finish == Finish::kStopToken;
    if (is_stop_token) update.ending = event.token->token;
    if (event.finish == Finish::kLength) update.ending = ReachedLength{};
    if (stream_) {
      if (event.token && (!is_stop_token || keep_stop_token_)) update.text = stream_->push(event.token->token);
      if (update.ending) update.text += stream_->finish();
      if (stream_->matched_stop()) update.ending = *stream_->matched_stop();
    }
    const bool go_on = !update.ending && event.finish == Finish::kNotYet;
    if (!event.failed()) count(event, update.time, !go_on);
    const size_t logprobs = event.token ? logprobs_per_token_ : 0;
    update.event = std::move(event);
    mailbox_->post(std::move(update), logprobs);
    return go_on;
  }

 private:
  void count(const Event& event, double now, bool last) {
    if (!last_event_) metrics_->count_prompt(prompt_tokens_, event.cached_tokens, now - arrived_);
    if (event.token) metrics_->count_token(last_event_ ? std::optional(now - *last_event_) : std::nullopt);
    if (last) metrics_->count_finished(now - arrived_);
    last_event_ = now;
  }

  std::shared_ptr<Mailbox> mailbox_;
  size_t sequence_;
  Metrics* metrics_;
  size_t prompt_tokens_;
  double arrived_ = monotonic_seconds();
  std::optional<double> last_event_;
  std::optional<Detokenizer> stream_;
  bool keep_stop_token_;
  size_t logprobs_per_token_;
};

Generation::~Generation() {
  ticket_.reset();
  if (mailbox_) mailbox_->close();
  for (const CancelFlag& flag : cancel_flags_) *flag = true;
}

void Generation::add(Completion completion) {
  Request& request = completion.request;
  fit_to_context(completion, model_);
  // Where a grammar is complete, the end is all that it allows.
  if (completion.grammar && request.sampling.min_new_tokens > 0)
    fail<BadRequest>("A least number of tokens cannot go with a grammar");
  if (!completion.ignore_eos || completion.grammar)
    std::ranges::copy(model_.all_end_tokens(), std::back_inserter(request.sampling.stop_token_ids));
  validate(request, model_.generator->info());

  if (sequences_.size() + completion.samples > kMaxSequences) {
    fail<BadRequest>("A request may hold at most {} sequences, counting n for each prompt", kMaxSequences);
  }
  add_items(count_items(completion));
  const size_t logprobs_per_token = completion.reports_logprobs ? 1 + request.top_logprobs : 0;
  const size_t scored = request.score_prompt_from ? request.prompt.size() - *request.score_prompt_from : 0;
  prompt_logprobs_ += scored * logprobs_per_token * completion.samples;
  if (prompt_logprobs_ > kMaxRequestLogprobs) throw BadRequest(too_many_logprobs());
  if (!request.sampling.seed) request.sampling.seed = model_.default_seeds->next();

  std::optional<Detokenizer> stream;
  if (model_.tokenizer || !completion.output.stop.empty())
    stream.emplace(model_.require_tokenizer(), completion.output);
  const auto grammar = completion.grammar ? model_.grammars->compile(std::move(*completion.grammar)) : nullptr;
  if (grammar) compiling_.push_back(Grammars::follow(grammar));
  for (int sample = 0; sample < completion.samples; ++sample) {
    request.place_in_batch = static_cast<int>(sequences_.size());
    sequences_.push_back(
        {.prompt_index = prompts_, .id = completion.id, .prompt = request.prompt, .parser = completion.parser});
    if (grammar) request.constraint = Grammars::follow(grammar);
    waiting_.push_back({request, stream, completion.output.no_stop_trim, logprobs_per_token});
    // A wide odd stride, so that the samples of seed 1 do not repeat those of seed 0.
    *request.sampling.seed += 0x9e3779b97f4a7c15;
  }
  ++prompts_;
}

void Generation::add_items(size_t count) {
  items_ += count;
  if (items_ > kMaxRequestItems) {
    fail<BadRequest>("The batch is too large: its prompts, stops and biases pass {} items. Split it", kMaxRequestItems);
  }
}

// A token is held here and in the engine. A sequence's largest part is the state of its random generator.
size_t Generation::bytes() const {
  return items_ * 2 * sizeof(int32_t) + prompt_logprobs_ * sizeof(TokenScore) / 2 + sequences_.size() * 4096;
}

size_t Generation::logprobs() const { return prompt_logprobs_ + mailbox_->logprobs(); }

void Generation::start(std::function<void()> wake, bool every_token) {
  mailbox_ = std::make_shared<Mailbox>(std::move(wake), every_token);
  const size_t most_sequences = model_.generator->info().slots + model_.max_queued;
  ticket_ = model_.open_requests->open({sequences_.size(), [this](auto id) { abort(id); }}, most_sequences, [&] {
    for (Waiting& waiting : std::exchange(waiting_, {})) {
      Sink sink(mailbox_, cancel_flags_.size(), *model_.metrics, waiting);
      cancel_flags_.push_back(model_.generator->submit(std::move(waiting.request), std::move(sink)));
    }
  });
}

// From any thread, so it reads only what start() has settled.
void Generation::abort(std::optional<std::string_view> id) {
  for (size_t index = 0; index < sequences_.size(); ++index) {
    if (id && *id != sequences_[index].id) continue;
    if (!cancel_flags_[index]->exchange(true)) mailbox_->post({.sequence = index, .ending = Aborted{}});
  }
}

// The engine would find the problem too, but only once the sequence is at the head of its queue.
void Generation::check_grammars() {
  for (; !compiling_.empty() && compiling_.back()->ready(); compiling_.pop_back()) {
    if (const std::string& problem = compiling_.back()->problem(); !problem.empty()) failure_ = {400, problem};
  }
}

std::vector<size_t> Generation::collect() {
  check_grammars();
  std::vector<size_t> changed;
  for (Update& update : mailbox_->take()) {
    Event& event = update.event;
    Sequence& sequence = sequences_[update.sequence];
    if (sequence.ending) continue;  // an abort and the engine's last words may cross
    sequence.cached_tokens = std::max(sequence.cached_tokens, event.cached_tokens);
    sequence.decode_steps = std::max(sequence.decode_steps, event.decode_steps);
    if (event.failed()) failure_ = {event.finish == Finish::kRefused ? 400 : 500, std::move(event.error)};
    if (update.time > 0) {
      if (!sequence.times) sequence.times = {event.prefill_seconds, update.time};
      sequence.times->last_token = update.time;
    }
    if (sequence.parser) parse(update, sequence);
    if (!event.prompt_scores.empty()) sequence.prompt_scores = std::move(event.prompt_scores);
    if (event.token) sequence.tokens.push_back(std::move(*event.token));
    sequence.text += update.text;
    sequence.ending = std::move(update.ending);
    if (sequence.ending) ++ended_;
    changed.push_back(update.sequence);
  }
  if (logprobs() > kMaxRequestLogprobs) failure_ = {400, too_many_logprobs()};
  if (finished() || failure_) ticket_.reset();
  std::ranges::sort(changed);
  changed.erase(std::unique(changed.begin(), changed.end()), changed.end());
  return changed;
}

}  // namespace tandem::server
