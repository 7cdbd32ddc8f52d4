#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "server/completion.h"

namespace tandem::server {

// Prompt tokens, stop ids, stop bytes and biases, summed over one request's sequences, which each get a copy; and the
// bytes of its grammars.
inline constexpr size_t kMaxRequestItems = size_t{1} << 24;

struct ReachedLength {};
struct Aborted {};
// Why a sequence ended. The last two are a stop token and a stop string.
using Ending = std::variant<ReachedLength, Aborted, int32_t, std::string>;

// One sample of one prompt, as far as it has come.
struct Sequence {
  size_t prompt_index = 0;
  std::string id;
  std::vector<int32_t> prompt;
  int cached_tokens = 0;
  std::vector<TokenScore> prompt_scores;
  std::vector<TokenScore> tokens;  // with the one that stopped it
  std::string text;                // without
  std::optional<Ending> ending;
  std::optional<AnswerParser> parser;  // of a chat; it has had all the text
  int reasoning_tokens = 0;
};

struct Failure {
  int status;
  std::string message;
};

// The sequences of one HTTP request, and their way from the engine's thread to the reader's.
// Destroying it cancels what is unfinished.
class Generation {
 public:
  explicit Generation(const ServedModel& model) : model_(model) {}
  Generation(const Generation&) = delete;
  Generation& operator=(const Generation&) = delete;
  ~Generation();

  // Checks the next prompt, and adds a sequence for each of its samples. Throws BadRequest.
  void add(Completion completion);

  // Submits them all. `wake` is called from the engine's thread when a sequence ends, or with `every_token` whenever
  // one grows, but only once for each collect() and never after the destructor. Throws Overloaded.
  void start(std::function<void()> wake, bool every_token);

  // Brings sequences() and failure() up to date. Returns the indices of those that changed, in order.
  std::vector<size_t> collect();

  [[nodiscard]] std::span<const Sequence> sequences() const { return sequences_; }
  [[nodiscard]] bool finished() const { return ended_ == sequences_.size(); }
  [[nodiscard]] const std::optional<Failure>& failure() const { return failure_; }

 private:
  class Mailbox;
  class Sink;
  struct Waiting {
    Request request;
    std::optional<OutputStream> stream;
    bool keep_stop_token = false;
  };

  void abort(std::optional<std::string_view> id);

  const ServedModel& model_;
  std::vector<Sequence> sequences_;
  std::vector<Waiting> waiting_;
  std::vector<CancelFlag> cancel_flags_;
  std::shared_ptr<Mailbox> mailbox_;
  OpenRequests::Ticket ticket_;
  size_t prompts_ = 0;
  size_t items_ = 0;
  size_t ended_ = 0;
  std::optional<Failure> failure_;
};

}  // namespace tandem::server
