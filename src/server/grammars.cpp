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

class GrammarConstraint final : public Constraint, public std::enable_shared_from_this<GrammarConstraint> {
 public:
  explicit GrammarConstraint(std::shared_ptr<Grammars::Compilation> compilation)
      : compilation_(std::move(compilation)) {}

  [[nodiscard]] bool ready() const override { return compilation_->done && !working_; }
  [[nodiscard]] const std::string& problem() const override {
    return compilation_->grammar ? problem_ : compilation_->problem;
  }
  [[nodiscard]] std::span<const uint32_t> allowed() const override {
    return cursor_ ? mask_ : compilation_->grammar->first_mask();
  }

  // Its thread starts on the engine's processor, which is free while the engine waits for the mask. It may then move.
  void advance(int32_t token) override {
    working_ = true;
    std::thread([self = shared_from_this(), token] {
      unpin_current_thread();
      self->move_past(token);
      self->working_ = false;
    }).detach();
  }

 private:
  void move_past(int32_t token) try {
    const double start = monotonic_seconds();
    if (!cursor_) cursor_.emplace(*compilation_->grammar);
    cursor_->accept(token);
    cursor_->fill(mask_);
    if (monotonic_seconds() - start > kMaxMaskSeconds)
      fail("it is so ambiguous that a token takes over {} s", kMaxMaskSeconds);
  } catch (const std::exception& error) {
    problem_ = describe(error);
  }

  std::shared_ptr<Grammars::Compilation> compilation_;
  std::atomic<bool> working_{false};
  std::optional<Grammar::Cursor> cursor_;
  TokenMask mask_;
  std::string problem_;
};

}  // namespace

Grammars::Grammars(std::function<GrammarVocabulary()> make_vocabulary) : make_vocabulary_(std::move(make_vocabulary)) {}

std::shared_ptr<Grammars::Compilation> Grammars::compile(GrammarSource source) {
  if (source.tag.size() > kMaxGrammarBytes) {
    fail<BadRequest>("The grammar or schemas take {} bytes, and the limit is {}", source.tag.size(), kMaxGrammarBytes);
  }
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
