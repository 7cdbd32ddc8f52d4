#include "server/api.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "server/admin.h"
#include "server/protocols/anthropic.h"
#include "server/protocols/native.h"
#include "server/protocols/openai.h"
#include "server/protocols/responses.h"
#include "server/web/live.h"
#include "server/web/web_page.h"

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
  Exposure exposure_to_get = Exposure::kReads;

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
    return error_piece(call.write_error, {404, fmt::format("The only model here is {}", call.model.name)});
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
    Route{"/flush_cache", kGetOrPost, at_once<operations::flush_cache>, /*needs_key=*/true, Exposure::kActs},
    Route{"/live", kGet, at_once<live>},
    Route{"/health", kGet, at_once<health>, /*needs_key=*/false},
    Route{"/health_generate", kGet, operations::health_generate, /*needs_key=*/false, Exposure::kActs},
    Route{"/metrics", kGet, at_once<operations::metrics>, /*needs_key=*/false},
    Route{"/metrics/", kGet, at_once<operations::metrics>, /*needs_key=*/false},
};

ErrorWriter error_writer_for(std::string_view path) {
  if (path.starts_with("/v1/messages")) return anthropic::error;
  if (path.starts_with("/v1/responses")) return responses::error;
  return path.starts_with("/v1/") ? openai::error : native::error;
}

const Route* find_route(std::string_view path) {
  const auto* route = std::ranges::find_if(kRoutes, [&](const Route& known) { return known.matches(path); });
  return route == kRoutes.end() ? nullptr : route;
}

Failure wrong_method(std::string_view methods) {
  return {
      .status = 405, .message = fmt::format("Use one of {}", methods), .headers = {fmt::format("Allow: {}", methods)}};
}

Access listening_as(Access access, const std::string& host) {
  access.own_name = host;
  return access;
}

}  // namespace

Api::Api(const std::string& host, uint16_t port, Access access)
    : access_(listening_as(std::move(access), host)),
      http_(
          host, port,
          {.screen = [this](const HttpRequest& request) { return screen(request); },
           .answer =
               [this](const HttpRequest& request, Waker wake) {
                 return with_headers(answer(request, std::move(wake)), access_.origin_headers(request));
               },
           .refuse = [this](const HttpRequest& request, const Failure& failure) { return refuse(request, failure); }}) {
}

HttpPiece Api::readable(const HttpRequest& request, HttpPiece piece) const {
  std::ranges::move(access_.origin_headers(request), std::back_inserter(piece.headers));
  return piece;
}

HttpPiece Api::refuse(const HttpRequest& request, const Failure& failure) const {
  return readable(request, error_piece(error_writer_for(request.path), failure));
}

std::optional<HttpPiece> Api::screen(const HttpRequest& request) const {
  const Route* route = find_route(request.path);
  std::optional<HttpPiece> page = web_page_part(request.path);
  const bool is_get = request.method == "GET";
  const Exposure exposure = !is_get            ? Exposure::kActs
                            : route != nullptr ? route->exposure_to_get
                            : page             ? Exposure::kStaticFile
                                               : Exposure::kReads;
  if (const auto failure = access_.check_host(request)) return refuse(request, *failure);
  if (const auto failure = access_.check_page(request, exposure)) return refuse(request, *failure);
  if (request.method == "OPTIONS" && !access_.origin_headers(request).empty()) return readable(request, preflight());
  if (page) return is_get ? readable(request, std::move(*page)) : refuse(request, wrong_method(kGet));

  // Without the key, no one may make the server buffer a body.
  if ((route == nullptr || route->needs_key || request.has_body) && !access_.has_key(request)) {
    return refuse(request,
                  {.status = 401,
                   .message = "Send the server's API key in the header Authorization: Bearer KEY, or x-api-key",
                   .headers = {"WWW-Authenticate: Bearer"}});
  }
  if (route == nullptr) return refuse(request, {404, fmt::format("There is no route {:.200}", request.path)});
  if (!route->allows(request.method)) return refuse(request, wrong_method(route->methods));
  return std::nullopt;
}

std::unique_ptr<HttpReply> Api::answer(const HttpRequest& request, Waker wake) const {
  const ErrorWriter write_error = error_writer_for(request.path);
  const auto failed = [&](const Failure& failure) { return ready_reply(error_piece(write_error, failure)); };
  const ServedModel* model = model_;
  if (model == nullptr) return failed(unavailable("The model is still loading"));
  const Route& route = *find_route(request.path);
  try {
    return route.answer({request, *model, write_error, std::move(wake), access_.has_key(request)});
  } catch (const Overloaded& error) {
    log::warning("{} {}: 503 {}", request.method, route.path, error.what());
    return failed(unavailable(error.what()));
  } catch (const ContextOverflow& error) {
    return failed(error.failure());
  } catch (const BadRequest& error) {
    return failed({400, error.what()});
  } catch (const std::exception& error) {
    log::error("{} failed: {}", route.path, error.what());
    return failed({500, error.what()});
  }
}

}  // namespace tandem::server
