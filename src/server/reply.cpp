#include "server/reply.h"

#include <chrono>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"

namespace tandem::server {
namespace {

class GenerationReply final : public HttpReply {
 public:
  GenerationReply(const Call& call, RequestReader read)
      : path_(call.request.path), write_error_(call.write_error), generation_(call.model) {
    Json body = parse_object(call.request.body);
    translation_ = read(body, call.model, generation_);
    sent_.resize(generation_.sequences().size());
    generation_.start(call.wake, translation_->streamed());
  }

  std::optional<HttpPiece> poll() override {
    const std::vector<size_t> changed = generation_.collect();
    if (const auto& failure = generation_.failure()) {
      if (failure->status == 500) log::error("{} failed: {}", path_, failure->message);
      return error(failure->status, failure->message);
    }
    if (generation_.finished()) log_summary();
    if (translation_->streamed()) return stream(changed);
    if (!generation_.finished()) return std::nullopt;
    return HttpPiece{.body = dump_json(translation_->whole(generation_.sequences()))};
  }

  HttpPiece interrupt(std::string_view reason) override { return error(503, reason); }

 private:
  [[nodiscard]] std::string_view end_of_stream() const {
    return translation_->names_events() ? "" : "data: [DONE]\n\n";
  }

  [[nodiscard]] std::string server_sent(const std::vector<Json>& events) const {
    std::string text;
    for (const Json& event : events) {
      if (translation_->names_events()) text += fmt::format("event: {}\n", event["type"].get_ref<const std::string&>());
      text += fmt::format("data: {}\n\n", dump_json(event));
    }
    return text;
  }

  // A client that reads slowly gets several tokens in one event, so nothing piles up for it.
  std::optional<HttpPiece> stream(const std::vector<size_t>& changed) {
    std::string text;
    for (const size_t index : changed) {
      const Sequence& sequence = generation_.sequences()[index];
      text += server_sent(translation_->events(index, sequence, sent_[index]));
      sent_[index] = {.anything = true, .tokens = sequence.tokens.size(), .text_bytes = sequence.text.size()};
    }
    if (generation_.finished()) {
      text += server_sent(translation_->closing_events(generation_.sequences()));
      text += end_of_stream();
    }
    if (text.empty()) return std::nullopt;
    stream_started_ = true;
    return HttpPiece{.content_type = "text/event-stream; charset=utf-8",
                     .headers = {"Cache-Control: no-cache"},
                     .body = std::move(text),
                     .last = generation_.finished()};
  }

  [[nodiscard]] HttpPiece error(int status, std::string_view message) const {
    if (!stream_started_) return error_piece(write_error_, status, message);
    return {.body =
                server_sent(std::vector(1, write_error_(status, message, /*in_stream=*/true))).append(end_of_stream())};
  }

  void log_summary() const {
    size_t prompt_tokens = 0;
    size_t cached_tokens = 0;
    size_t new_tokens = 0;
    for (const Sequence& sequence : generation_.sequences()) {
      prompt_tokens += sequence.prompt.size();
      cached_tokens += sequence.cached_tokens;
      new_tokens += sequence.tokens.size();
    }
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start_;
    log::info("{}: {} prompt tokens, {} of them cached, and {} new ones in {:.2f} s", path_, prompt_tokens,
              cached_tokens, new_tokens, elapsed.count());
  }

  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::string path_;
  ErrorWriter write_error_;
  Generation generation_;
  std::unique_ptr<Translation> translation_;
  std::vector<Sent> sent_;
  bool stream_started_ = false;
};

}  // namespace

HttpPiece error_piece(ErrorWriter write_error, int status, std::string_view message) {
  return {.status = status, .body = dump_json(write_error(status, message, /*in_stream=*/false))};
}

std::unique_ptr<HttpReply> generate_reply(const Call& call, RequestReader read) {
  return std::make_unique<GenerationReply>(call, read);
}

}  // namespace tandem::server
