#include "server/grammars.h"

#include <algorithm>

#include "base/clock.h"
#include "base/error.h"
#include "base/topology.h"

namespace tandem::server {

struct Grammars::Compilation {
  GrammarSource source;
  // Written before `done`.
  std::optional<Grammar> grammar;
  std::string problem;
  bool may_pass_later = false;  // the server was at fault
  std::atomic<bool> done{false};

  [[nodiscard]] size_t bytes() const { return source.tag.size() + (grammar ? grammar->bytes() : 0); }
};

namespace {

constexpr size_t kCompilers = 4;
constexpr size_t kRememberedGrammars = 256;
constexpr size_t kRememberedBytes = size_t{256} << 20;
constexpr double kMaxMaskSeconds = 2;

std::string describe(const std::exception& error) {
  return fmt::format("The grammar cannot be used: {:.400}", error.what());
}

// Makes one sequence's masks on a thread of its own, which may outlive the sequence.
class MaskMaker {
 public:
  explicit MaskMaker(Grammar grammar) : grammar_(std::move(grammar)) {}

  // The thread keeps off the engine's processor. It may take a worker's, as the other workers then take over its tasks.
  static std::shared_ptr<MaskMaker> start(const Grammar& grammar) {
    auto maker = std::make_shared<MaskMaker>(grammar);
    std::thread([maker] {
      leave_inherited_processor();
      maker->serve();
    }).detach();
    return maker;
  }

  void move_past(int32_t token) { give(token); }
  void stop() { give(kStop); }

  [[nodiscard]] bool ready() const { return order_ == kNothing; }
  // Only when it is ready.
  [[nodiscard]] const TokenMask& mask() const { return mask_; }
  [[nodiscard]] const std::string& problem() const { return problem_; }

 private:
  static constexpr int32_t kNothing = -1;
  static constexpr int32_t kStop = -2;

  void give(int32_t order) {
    order_ = order;
    order_.notify_one();
  }

  void serve() {
    for (;;) {
      order_.wait(kNothing);
      int32_t token = order_;
      if (token == kStop) return;
      make_mask(token);
      order_.compare_exchange_strong(token, kNothing);
    }
  }

  void make_mask(int32_t token) try {
    const double start = monotonic_seconds();
    if (!cursor_) cursor_.emplace(grammar_);
    cursor_->accept(token);
    cursor_->fill(mask_);
    if (monotonic_seconds() - start > kMaxMaskSeconds)
      fail("it is so ambiguous that a token takes over {} s", kMaxMaskSeconds);
  } catch (const std::exception& error) {
    problem_ = describe(error);
  }

  Grammar grammar_;
  std::atomic<int32_t> order_{kNothing};  // else a token to move past, until that is done
  std::optional<Grammar::Cursor> cursor_;
  TokenMask mask_;
  std::string problem_;
};

class GrammarConstraint final : public Constraint {
 public:
  explicit GrammarConstraint(std::shared_ptr<Grammars::Compilation> compilation)
      : compilation_(std::move(compilation)) {}
  GrammarConstraint(const GrammarConstraint&) = delete;
  GrammarConstraint& operator=(const GrammarConstraint&) = delete;
  ~GrammarConstraint() override {
    if (maker_) maker_->stop();
  }

  [[nodiscard]] bool ready() const override { return maker_ ? maker_->ready() : compilation_->done.load(); }
  [[nodiscard]] const std::string& problem() const override {
    return maker_ ? maker_->problem() : compilation_->problem;
  }
  [[nodiscard]] std::span<const uint32_t> allowed() const override {
    return maker_ ? maker_->mask() : compilation_->grammar->first_mask();
  }

  void advance(int32_t token) override {
    if (!maker_) maker_ = MaskMaker::start(*compilation_->grammar);
    maker_->move_past(token);
  }

 private:
  std::shared_ptr<Grammars::Compilation> compilation_;
  std::shared_ptr<MaskMaker> maker_;  // from the first token on, so that a queue holds no threads
};

}  // namespace

Grammars::Grammars(std::function<GrammarVocabulary()> make_vocabulary) : make_vocabulary_(std::move(make_vocabulary)) {}

std::shared_ptr<Grammars::Compilation> Grammars::compile(GrammarSource source) {
  const std::scoped_lock lock(mutex_);
  const auto known = std::ranges::find_if(finished_, [&](const auto& other) { return other->source == source; });
  if (known != finished_.end()) {
    finished_.splice(finished_.begin(), finished_, known);
    return finished_.front();
  }
  unfinished_.remove_if([](const auto& weak) {
    const auto other = weak.lock();
    return !other || other->done;
  });
  for (const auto& weak : unfinished_) {
    if (auto other = weak.lock(); other && other->source == source) return other;
  }
  auto compilation = std::make_shared<Compilation>();
  compilation->source = std::move(source);
  unfinished_.push_back(compilation);
  queue_.push_back(compilation);
  if (threads_.size() < kCompilers) threads_.emplace_back([this](const std::stop_token& stop) { serve(stop); });
  queued_.notify_one();
  return compilation;
}

std::shared_ptr<Constraint> Grammars::follow(std::shared_ptr<Compilation> compilation) {
  return std::make_shared<GrammarConstraint>(std::move(compilation));
}

void Grammars::serve(const std::stop_token& stop) {
  for (std::unique_lock lock(mutex_); queued_.wait(lock, stop, [&] { return !queue_.empty(); });) {
    const std::shared_ptr<Compilation> next = queue_.front().lock();
    queue_.pop_front();
    if (!next) continue;
    lock.unlock();
    try {
      std::call_once(vocabulary_made_, [&] { vocabulary_ = make_vocabulary_(); });
      next->grammar = vocabulary_->compile(next->source);
    } catch (const std::exception& error) {
      next->problem = describe(error);
      next->may_pass_later = dynamic_cast<const BadRequest*>(&error) == nullptr;
    }
    lock.lock();
    if (!next->may_pass_later) remember(next);
    next->done = true;
  }
}

void Grammars::remember(const std::shared_ptr<Compilation>& compilation) {
  finished_.push_front(compilation);
  size_t count = 0;
  size_t bytes = 0;
  finished_.remove_if([&](const auto& entry) {
    bytes += entry->bytes();
    return ++count > kRememberedGrammars || bytes > kRememberedBytes;
  });
}

}  // namespace tandem::server
