#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "net/http_server.h"
#include "server/completion.h"

namespace tandem::server {

// Prompt tokens, stop ids, stop bytes and biases, summed over one request's sequences, which each get a copy; and the
// bytes of its grammars.
inline constexpr size_t kMaxRequestItems = size_t{1} << 24;
// Log-probabilities in one request's reply: for each position, the token's own and its alternatives.
inline constexpr size_t kMaxRequestLogprobs = size_t{1} << 21;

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
  int decode_steps = 0;
  std::vector<TokenScore> prompt_scores;
  std::vector<TokenScore> tokens;  // with the one that stopped it
  std::string text;                // without
  std::optional<Ending> ending;
  std::optional<AnswerParser> parser;  // of a chat; it has had all the text
  int reasoning_tokens = 0;

  struct Times {
    double prefill_seconds;
    double first_token;  // on the monotonic clock
    double last_token;
  };
  std::optional<Times> times;  // once its prompt is computed

  [[nodiscard]] bool was_aborted() const { return ending && std::holds_alternative<Aborted>(*ending); }
  // By the length limit or an abort.
  [[nodiscard]] bool was_cut_off() const {
    return was_aborted() || (ending && std::holds_alternative<ReachedLength>(*ending));
  }
};

// The sequences of one HTTP request, and their way from the engine's thread to the reader's.
// Destroying it cancels what is unfinished.
class Generation {
 public:
  explicit Generation(const ServedModel& model, size_t most_input_bytes = SIZE_MAX)
      : model_(model), most_input_bytes_(most_input_bytes) {}
  Generation(const Generation&) = delete;
  Generation& operator=(const Generation&) = delete;
  ~Generation();

  // For input that the body only refers to. Throws LargeInput.
  void expect_input(size_t bytes) const {
    if (bytes > most_input_bytes_) throw LargeInput{};
  }
  // Checks the next prompt, and adds a sequence for each of its samples. Throws BadRequest.
  void add(Completion completion);
  // Counts what else a protocol copies for each sequence against kMaxRequestItems. Throws BadRequest.
  void add_items(size_t count);
  // In place of add(), for a failure that the protocol reports in a stream.
  void refuse(Failure failure) { failure_ = std::move(failure); }

  // Submits them all. `wake` is called from the engine's thread when a sequence ends, or with `every_token` whenever
  // one grows, but only once for each collect() and never after the destructor. Throws Overloaded.
  void start(std::function<void()> wake, bool every_token);

  // Brings sequences() and failure() up to date. Returns the indices of those that changed, in order.
  std::vector<size_t> collect();

  [[nodiscard]] std::span<const Sequence> sequences() const { return sequences_; }
  [[nodiscard]] bool finished() const { return ended_ == sequences_.size(); }
  [[nodiscard]] const std::optional<Failure>& failure() const { return failure_; }
  [[nodiscard]] bool awaits_grammar() const { return !compiling_.empty(); }
  // Roughly what it holds here and in the engine, before it generates.
  [[nodiscard]] size_t bytes() const;
  // Those that the reply will hold for the prompts, and for the tokens that have been generated so far.
  [[nodiscard]] size_t logprobs() const;

 private:
  class Mailbox;
  class Sink;
  struct Waiting {
    Request request;
    std::optional<Detokenizer> stream;
    bool keep_stop_token = false;
    size_t logprobs_per_token = 0;
  };

  void abort(std::optional<std::string_view> id);
  void check_grammars();

  const ServedModel& model_;
  size_t most_input_bytes_;
  std::vector<Sequence> sequences_;
  std::vector<Waiting> waiting_;
  std::vector<CancelFlag> cancel_flags_;
  std::vector<std::shared_ptr<Constraint>> compiling_;  // one for each prompt with a grammar, never advanced
  std::shared_ptr<Mailbox> mailbox_;
  OpenRequests::Ticket ticket_;
  size_t prompts_ = 0;
  size_t items_ = 0;
  size_t prompt_logprobs_ = 0;
  size_t ended_ = 0;
  std::optional<Failure> failure_;
};

}  // namespace tandem::server
