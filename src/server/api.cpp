#include "server/api.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "server/anthropic.h"
#include "server/live.h"
#include "server/native.h"
#include "server/openai.h"
#include "server/operations.h"
#include "server/responses.h"
#include "server/web_page.h"

namespace tandem::server {
namespace {

constexpr std::string_view kGet = "GET, HEAD";
constexpr std::string_view kPost = "POST, PUT";
constexpr std::string_view kGetOrPost = "GET, HEAD, POST";
constexpr std::string_view kModelCards = "/v1/models/";

struct Route {
  std::string_view path;  // one that ends in a slash takes everything below it
  std::string_view methods;
  std::unique_ptr<HttpReply> (*answer)(const Call& call);
  bool needs_key = true;

  [[nodiscard]] bool matches(std::string_view asked) const {
    return path.ends_with('/') ? asked.starts_with(path) : asked == path;
  }
  [[nodiscard]] bool allows(std::string_view method) const {
    return fmt::format(" {},", methods).find(fmt::format(" {},", method)) != std::string::npos;
  }
};

template <HttpPiece (*Answer)(const Call&)>
std::unique_ptr<HttpReply> at_once(const Call& call) {
  return ready_reply(Answer(call));
}

template <Json (*Describe)(const ServedModel&)>
std::unique_ptr<HttpReply> describing(const Call& call) {
  return ready_reply({.body = dump_json(Describe(call.model))});
}

template <RequestReader Read>
std::unique_ptr<HttpReply> generating(const Call& call) {
  return generate_reply(call, Read);
}

HttpPiece health(const Call& /*call*/) { return {.content_type = "text/plain"}; }

HttpPiece model_card(const Call& call) {
  if (call.request.path.substr(kModelCards.size()) != call.model.name) {
    return error_piece(call.write_error, 404, fmt::format("The only model here is {}", call.model.name));
  }
  return {.body = dump_json(openai::model_card(call.model))};
}

constexpr std::array kRoutes{
    Route{"/generate", kPost, generating<native::read_generate>},
    Route{"/v1/completions", kPost, generating<openai::read_completion>},
    Route{"/v1/chat/completions", kPost, generating<openai::read_chat>},
    Route{"/v1/responses", kPost, generating<responses::read_response>},
    Route{responses::kStoredPath, kGet, at_once<responses::stored>},
    Route{"/v1/messages", kPost, generating<anthropic::read_message>},
    Route{"/v1/messages/count_tokens", kPost, at_once<anthropic::count_tokens>},
    Route{"/v1/models", kGet, describing<openai::model_list>},
    Route{kModelCards, kGet, at_once<model_card>},
    Route{"/get_model_info", kGet, describing<native::model_info>},
    Route{"/model_info", kGet, describing<native::model_info>},
    Route{"/get_server_info", kGet, at_once<operations::server_info>},
    Route{"/server_info", kGet, at_once<operations::server_info>},
    Route{"/tokenize", kPost, at_once<operations::tokenize>},
    Route{"/v1/tokenize", kPost, at_once<operations::tokenize>},
    Route{"/detokenize", kPost, at_once<operations::detokenize>},
    Route{"/v1/detokenize", kPost, at_once<operations::detokenize>},
    Route{"/abort_request", kPost, at_once<operations::abort_request>},
    Route{"/flush_cache", kGetOrPost, at_once<operations::flush_cache>},
    Route{"/live", kGet, at_once<live>},
    Route{"/health", kGet, at_once<health>, /*needs_key=*/false},
    Route{"/health_generate", kGet, operations::health_generate, /*needs_key=*/false},
    Route{"/metrics", kGet, at_once<operations::metrics>, /*needs_key=*/false},
    Route{"/metrics/", kGet, at_once<operations::metrics>, /*needs_key=*/false},
};

ErrorWriter error_writer_for(std::string_view path) {
  if (path.starts_with("/v1/messages")) return anthropic::error;
  if (path.starts_with("/v1/responses")) return responses::error;
  return path.starts_with("/v1/") ? openai::error : native::error;
}

}  // namespace

Api::Api(const std::string& host, uint16_t port, Access access)
    : access_(std::move(access)),
      http_(
          host, port,
          [this](const HttpRequest& request, Waker wake) {
            std::vector<std::string> headers = access_.origin_headers(request);
            const bool asks_leave = request.method == "OPTIONS" && !headers.empty();
            return with_headers(asks_leave ? ready_reply(preflight()) : answer(request, std::move(wake)),
                                std::move(headers));
          },
          [](int status, std::string_view message) { return error_piece(native::error, status, message); }) {}

std::unique_ptr<HttpReply> Api::answer(const HttpRequest& request, Waker wake) const {
  const std::string_view path = request.path;
  const ErrorWriter write_error = error_writer_for(path);
  const auto refuse = [&](int status, std::string_view message, std::vector<std::string> headers = {}) {
    HttpPiece piece = error_piece(write_error, status, message);
    piece.headers = std::move(headers);
    return ready_reply(std::move(piece));
  };
  const auto refuse_method = [&](std::string_view methods) {
    return refuse(405, fmt::format("Use one of {}", methods), {fmt::format("Allow: {}", methods)});
  };

  if (std::optional<HttpPiece> part = web_page_part(path)) {
    return request.method == "GET" ? ready_reply(std::move(*part)) : refuse_method(kGet);
  }
  const auto* route = std::ranges::find_if(kRoutes, [&](const Route& known) { return known.matches(path); });
  if ((route == kRoutes.end() || route->needs_key) && !access_.admits(request)) {
    return refuse(401, "Send the server's API key in the header Authorization: Bearer KEY, or x-api-key",
                  {"WWW-Authenticate: Bearer"});
  }
  if (route == kRoutes.end()) return refuse(404, fmt::format("There is no route {}", path.substr(0, 200)));
  if (!route->allows(request.method)) return refuse_method(route->methods);
  const ServedModel* model = model_;
  if (model == nullptr) return refuse(503, "The model is still loading", {"Retry-After: 5"});

  try {
    return route->answer({request, *model, write_error, std::move(wake)});
  } catch (const Overloaded& error) {
    return refuse(503, error.what(), {"Retry-After: 5"});
  } catch (const BadRequest& error) {
    return refuse(400, error.what());
  } catch (const std::exception& error) {
    log::error("{} failed: {}", route->path, error.what());
    return refuse(500, error.what());
  }
}

}  // namespace tandem::server
