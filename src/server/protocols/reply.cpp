#include "server/protocols/reply.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/clock.h"
#include "base/error.h"
#include "base/log.h"
#include "server/request_log.h"

namespace tandem::server {
namespace {

// A stream's headers wait this long for the first token, so that an early failure still gets its own status.
constexpr double kFirstKeepAliveSeconds = 2;
constexpr double kKeepAliveSeconds = 5;
// A request that holds more than this may take tens of milliseconds to write one piece.
constexpr size_t kLargeReplyBytes = size_t{4} << 20;
constexpr size_t kLargeReplyLogprobs = 10'000;

class GenerationReply final : public HttpReply {
 public:
  GenerationReply(const Call& call, RequestReader read)
      : path_(call.request.path),
        write_error_(call.write_error),
        generation_(call.model, call.request.most_input_bytes) {
    Json body = parse_object(call.request.body);
    translation_ = read(body, call.model, generation_);
    sent_.resize(generation_.sequences().size());
    // A protocol may keep parts of the body, to repeat them in its reply.
    bytes_ = call.request.body.size() + generation_.bytes();
    if (call.request.memory != nullptr && !call.request.memory->grow_to(bytes_)) throw Overloaded(kBudgetIsSpent);
    generation_.start(call.wake, translation_->streamed());
  }
  GenerationReply(const GenerationReply&) = delete;
  GenerationReply& operator=(const GenerationReply&) = delete;
  ~GenerationReply() override {
    if (!logged_) log_outcome("cancelled, as the client left");
  }

  [[nodiscard]] bool is_large() const override {
    return bytes_ > kLargeReplyBytes || generation_.logprobs() > kLargeReplyLogprobs;
  }

  std::optional<HttpPiece> poll() override {
    const std::vector<size_t> changed = generation_.collect();
    if (const auto& failure = generation_.failure()) {
      if (failure->status == 500) log::error("{} failed: {}", path_, failure->message);
      return fail_with(*failure);
    }
    if (generation_.finished()) {
      const bool aborted = std::ranges::any_of(generation_.sequences(), &Sequence::was_aborted);
      log_outcome(aborted ? "aborted" : "");
      if (aborted && !translation_->reports_aborts()) {
        return fail_with(
            {.message = "The request was aborted through /abort_request", .headers = {"x-should-retry: false"}});
      }
    }
    if (translation_->streamed()) return stream(changed);
    if (!generation_.finished()) return std::nullopt;
    return HttpPiece{.body = dump_json(translation_->whole(generation_.sequences()))};
  }

  HttpPiece interrupt(std::string_view reason) override {
    log_outcome("interrupted");
    return fail_with({503, std::string(reason)});
  }

 private:
  void log_outcome(std::string_view outcome) {
    if (!std::exchange(logged_, true)) log_request(path_, generation_, monotonic_seconds() - start_, outcome);
  }

  void append_events(const std::vector<Json>& events, std::string& text) const {
    for (const Json& event : events) {
      if (translation_->names_events()) text += fmt::format("event: {}\n", event["type"].get_ref<const std::string&>());
      text += "data: ";
      append_json(event, text);
      text += "\n\n";
    }
  }

  HttpPiece stream_piece(std::string text, bool last) {
    if (last && !translation_->names_events()) text += "data: [DONE]\n\n";
    last_piece_ = monotonic_seconds();
    return {.content_type = "text/event-stream; charset=utf-8",
            .headers = {"Cache-Control: no-cache", "X-Accel-Buffering: no"},
            .body = std::move(text),
            .last = last};
  }

  // A grammar that is still being compiled may yet earn a 400.
  [[nodiscard]] bool needs_keep_alive() const {
    const double now = monotonic_seconds();
    if (last_piece_) return now - *last_piece_ >= kKeepAliveSeconds;
    return now - start_ >= kFirstKeepAliveSeconds && !generation_.awaits_grammar();
  }

  // A client that reads slowly gets several tokens in one event, so nothing piles up for it.
  std::optional<HttpPiece> stream(const std::vector<size_t>& changed) {
    const std::span<const Sequence> sequences = generation_.sequences();
    std::string text;
    for (const size_t index : changed) {
      const Sequence& sequence = sequences[index];
      append_events(translation_->events(index, sequence, sent_[index]), text);
      sent_[index] = {.anything = true, .tokens = sequence.tokens.size(), .text_bytes = sequence.text.size()};
    }
    if (generation_.finished()) {
      append_events(translation_->closing_events(sequences), text);
    } else if (text.empty()) {
      if (!needs_keep_alive()) return std::nullopt;
      const size_t open = std::ranges::find_if(sequences, [](auto& each) { return !each.ending; }) - sequences.begin();
      append_events(translation_->keep_alive_events(open, sequences[open], sent_[open]), text);
    }
    return stream_piece(std::move(text), generation_.finished());
  }

  HttpPiece fail_with(const Failure& failure) {
    logged_ = true;
    if (!last_piece_ && !translation_->streams_failure(failure)) return error_piece(write_error_, failure);
    if (failure.status < 500) log::warning("POST {}: {} in a stream: {:.600}", path_, failure.status, failure.message);
    std::string text;
    append_events(translation_->failure_events(failure), text);
    return stream_piece(std::move(text), /*last=*/true);
  }

  double start_ = monotonic_seconds();
  std::string path_;
  ErrorWriter write_error_;
  Generation generation_;
  std::unique_ptr<Translation> translation_;
  std::vector<Sent> sent_;
  size_t bytes_ = 0;
  std::optional<double> last_piece_;  // of a stream that has begun
  bool logged_ = false;
};

}  // namespace

HttpPiece error_piece(ErrorWriter write_error, const Failure& failure) {
  return {.status = failure.status,
          .headers = failure.headers,
          .body = dump_json(write_error(failure)),
          .reason = failure.message};
}

std::unique_ptr<HttpReply> generate_reply(const Call& call, RequestReader read) {
  return std::make_unique<GenerationReply>(call, read);
}

}  // namespace tandem::server
