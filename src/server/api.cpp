#include "server/api.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "server/native.h"
#include "server/openai.h"
#include "server/reply.h"

namespace tandem::server {
namespace {

constexpr std::string_view kHealthPath = "/health";

// Either answers a GET at once, or generates for a POST.
struct Route {
  std::string_view path;  // one that ends in a slash takes everything below it
  HttpPiece (*get)(const ServedModel& model, std::string_view below) = nullptr;
  RequestReader read = nullptr;

  [[nodiscard]] bool matches(std::string_view asked) const {
    return path.ends_with('/') ? asked.starts_with(path) : asked == path;
  }
};

HttpPiece health(const ServedModel& /*model*/, std::string_view /*below*/) { return {.content_type = "text/plain"}; }

HttpPiece model_info(const ServedModel& model, std::string_view /*below*/) {
  return {.body = dump_json(native::model_info(model))};
}

HttpPiece model_list(const ServedModel& model, std::string_view /*below*/) {
  return {.body = dump_json(openai::model_list(model))};
}

HttpPiece model_card(const ServedModel& model, std::string_view id) {
  if (id != model.name) return error_piece(openai::error, 404, fmt::format("The only model here is {}", model.name));
  return {.body = dump_json(openai::model_card(model))};
}

constexpr std::array kRoutes{
    Route{.path = kHealthPath, .get = health},
    Route{.path = "/get_model_info", .get = model_info},
    Route{.path = "/model_info", .get = model_info},
    Route{.path = "/generate", .read = native::read_generate},
    Route{.path = "/v1/models", .get = model_list},
    Route{.path = "/v1/models/", .get = model_card},
    Route{.path = "/v1/completions", .read = openai::read_completion},
    Route{.path = "/v1/chat/completions", .read = openai::read_chat},
};

// Takes as long wherever the first wrong byte is.
bool carries_key(std::string_view authorization, std::string_view key) {
  constexpr std::string_view kScheme = "bearer ";
  if (authorization.size() != kScheme.size() + key.size()) return false;
  const auto lower = [](unsigned char c) { return std::tolower(c); };
  if (!std::ranges::equal(authorization.substr(0, kScheme.size()), kScheme, {}, lower)) return false;
  const std::string_view given = authorization.substr(kScheme.size());
  unsigned difference = 0;
  for (size_t i = 0; i < key.size(); ++i) difference |= static_cast<uint8_t>(given[i] ^ key[i]);
  return difference == 0;
}

}  // namespace

Api::Api(const std::string& host, uint16_t port, std::optional<std::string> key)
    : key_(std::move(key)),
      http_(
          host, port, [this](const HttpRequest& request, Waker wake) { return answer(request, std::move(wake)); },
          [](int status, std::string_view message) { return error_piece(native::error, status, message); }) {}

std::unique_ptr<HttpReply> Api::answer(const HttpRequest& request, Waker wake) const {
  const std::string_view path = request.path;
  const ErrorWriter write_error = path.starts_with("/v1/") ? openai::error : native::error;
  const auto refuse = [&](int status, std::string_view message, std::vector<std::string> headers = {}) {
    HttpPiece piece = error_piece(write_error, status, message);
    piece.headers = std::move(headers);
    return ready_reply(std::move(piece));
  };

  if (key_ && path != kHealthPath && !carries_key(request.authorization, *key_)) {
    return refuse(401, "Send the server's API key in the header Authorization: Bearer KEY",
                  {"WWW-Authenticate: Bearer"});
  }
  const auto* route = std::ranges::find_if(kRoutes, [&](const Route& known) { return known.matches(path); });
  if (route == kRoutes.end()) return refuse(404, fmt::format("There is no route {}", path.substr(0, 200)));
  if (route->get != nullptr && request.method != "GET") return refuse(405, "Use GET", {"Allow: GET, HEAD"});
  if (route->read != nullptr && request.method != "POST" && request.method != "PUT") {
    return refuse(405, "Use POST", {"Allow: POST, PUT"});
  }
  const ServedModel* model = model_;
  if (model == nullptr) return refuse(503, "The model is still loading", {"Retry-After: 5"});

  try {
    if (route->get != nullptr) return ready_reply(route->get(*model, path.substr(route->path.size())));
    return generate_reply(request, route->read, write_error, *model, std::move(wake));
  } catch (const BadRequest& error) {
    return refuse(400, error.what());
  } catch (const std::exception& error) {
    log::error("{} failed: {}", route->path, error.what());
    return refuse(500, error.what());
  }
}

}  // namespace tandem::server
