#include "server/admin.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "backend/views.h"
#include "base/error.h"

namespace tandem::server::operations {
namespace {

constexpr std::string_view kPlainText = "text/plain; charset=utf-8";
constexpr double kHealthyStepSeconds = 20;

HttpPiece health_piece(bool healthy) { return {.status = healthy ? 200 : 503, .content_type = kPlainText}; }

class OneTokenReply final : public HttpReply {
 public:
  explicit OneTokenReply(const Call& call) : generation_(call.model) {
    generation_.add({.request = {.prompt = {0}}, .max_new_tokens = 1});
    generation_.start(call.wake, /*every_token=*/false);
  }

  std::optional<HttpPiece> poll() override {
    generation_.collect();
    if (!generation_.failure() && !generation_.finished()) return std::nullopt;
    return health_piece(!generation_.failure());
  }

  HttpPiece interrupt(std::string_view /*reason*/) override { return health_piece(false); }

 private:
  Generation generation_;
};

}  // namespace

HttpPiece metrics(const Call& call) {
  const Generator& engine = *call.model.generator;
  const bool hides_path = !call.has_key && !call.model.public_name.empty();
  return {.content_type = "text/plain; version=0.0.4; charset=utf-8",
          .body = call.model.metrics->render(hides_path ? call.model.public_name : call.model.name, engine.info(),
                                             engine.stats())};
}

HttpPiece server_info(const Call& call) {
  const ServedModel& model = call.model;
  const ModelInfo& info = model.generator->info();
  const EngineStats stats = model.generator->stats();
  const Json state{{"num_running_reqs", stats.running},
                   {"num_queue_reqs", stats.waiting},
                   {"num_used_tokens", stats.used_tokens},
                   {"effective_max_running_requests_per_dp", info.slots}};
  return {.body = dump_json({{"version", TANDEM_VERSION},
                             {"model_path", model.model_path},
                             {"tokenizer_path", model.tokenizer_path},
                             {"served_model_name", model.name},
                             {"context_length", info.context_length},
                             {"max_req_input_len", info.context_length},
                             {"max_total_num_tokens", info.pool_tokens},
                             {"max_running_requests", info.slots},
                             {"max_queued_requests", model.max_queued},
                             {"chunked_prefill_size", info.step_tokens},
                             {"page_size", kPageTokens},
                             {"disable_radix_cache", !info.reuses_prefixes},
                             {"allow_auto_truncate", model.auto_truncate},
                             {"enable_cache_report", true},
                             {"tp_size", info.ranks},
                             {"dp_size", 1},
                             {"internal_states", Json::array({state})}})};
}

HttpPiece flush_cache(const Call& call) {
  if (!call.model.open_requests->empty()) {
    return {.status = 400,
            .content_type = kPlainText,
            .body = "The cache was not flushed: requests are running or waiting.\n",
            .reason = "Requests are running or waiting"};
  }
  call.model.generator->flush_cache();
  return {.content_type = kPlainText, .body = "Cache flushed.\n"};
}

HttpPiece abort_request(const Call& call) {
  const Json json = parse_object(call.request.body);
  const Field body(json);
  const bool all = body["abort_all"].flag(false);
  if (!all && body["rid"].text().empty()) fail<BadRequest>("Give the rid of a request, or set abort_all");
  call.model.open_requests->abort(all ? std::nullopt : std::optional(body["rid"].text()));
  return {.content_type = kPlainText};
}

HttpPiece tokenize(const Call& call) {
  const Json json = parse_object(call.request.body);
  const Field body(json);
  refuse_unsupported(body, call.model);
  const Field prompts = body["prompt"];
  if (!prompts) prompts.refuse("is missing");
  if (prompts.size() > kMaxSequences) prompts.refuse(fmt::format("may hold at most {} texts", kMaxSequences));
  const Tokenizer& tokenizer = call.model.require_tokenizer();
  Json tokens = Json::array();
  Json counts = Json::array();
  size_t total = 0;
  for (size_t i = 0; i < prompts.size(); ++i) {
    if (!prompts.item(i).is_text()) prompts.item(i).refuse("must be a string");
    const std::vector<int32_t> ids = tokenizer.encode(prompts.item(i).text(), body["add_special_tokens"].flag(true));
    total += ids.size();
    if (total > kMaxRequestItems) prompts.refuse(fmt::format("makes more than {} tokens", kMaxRequestItems));
    tokens.push_back(verbatim_json(fmt::format("[{}]", fmt::join(ids, ","))));
    counts.push_back(ids.size());
  }
  return {.body = dump_json({{"tokens", std::move(prompts.is_list() ? tokens : tokens[0])},
                             {"count", std::move(prompts.is_list() ? counts : counts[0])},
                             {"max_model_len", call.model.generator->info().context_length}})};
}

HttpPiece detokenize(const Call& call) {
  constexpr size_t kMaxTokens = size_t{1} << 21;
  const Json json = parse_object(call.request.body);
  const Field body(json);
  const Field given = body["tokens"];
  if (!given.is_list()) given.refuse("must be a list of token ids, or a list of those");
  const Tokenizer& tokenizer = call.model.require_tokenizer();
  const int vocabulary = std::max(tokenizer.vocab_size(), call.model.generator->info().vocab_size);
  size_t total = 0;
  size_t bytes = 0;
  const auto decode = [&](const Field& list) {
    if (!list.is_list()) list.refuse("must be a list of token ids");
    const std::vector<int32_t> ids = list.integers();
    total += ids.size() + 1;
    if (total > kMaxTokens) given.refuse(fmt::format("must hold under {} ids", kMaxTokens));
    for (const int32_t id : ids) {
      if (id < 0 || id >= vocabulary) list.refuse(fmt::format("holds {}, outside 0 to {}", id, vocabulary - 1));
      bytes += tokenizer.bytes(id).size();
    }
    if (bytes > kMaxBodyBytes) given.refuse(fmt::format("spell more than {} MiB of text", kMaxBodyBytes >> 20));
    return tokenizer.decode(ids, body["skip_special_tokens"].flag(true));
  };
  if (given.size() == 0 || !given.item(0).is_list()) return {.body = dump_json({{"text", decode(given)}})};
  Json texts = Json::array();
  for (size_t i = 0; i < given.size(); ++i) texts.push_back(decode(given.item(i)));
  return {.body = dump_json({{"text", std::move(texts)}})};
}

// A busy server would keep the probe in its queue, so there its steps are the evidence.
std::unique_ptr<HttpReply> health_generate(const Call& call) {
  if (call.model.open_requests->empty()) return std::make_unique<OneTokenReply>(call);
  return ready_reply(health_piece(call.model.generator->stats().seconds_in_step < kHealthyStepSeconds));
}

}  // namespace tandem::server::operations
