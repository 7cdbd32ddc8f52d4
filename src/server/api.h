#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "server/access.h"
#include "server/served_model.h"

namespace tandem::server {

// The routes, on a listening socket. All but the web page answer 503 until open().
class Api {
 public:
  // Throws Error if it cannot listen.
  Api(const std::string& host, uint16_t port, Access access);

  // The model must stay until the server has stopped.
  void open(const ServedModel& model) { model_ = &model; }

  HttpServer& http() { return http_; }

 private:
  // As in HttpRoutes. Only a request that passed the screen is answered.
  [[nodiscard]] std::optional<HttpPiece> screen(const HttpRequest& request) const;
  [[nodiscard]] std::unique_ptr<HttpReply> answer(const HttpRequest& request, Waker wake) const;
  [[nodiscard]] HttpPiece refuse(const HttpRequest& request, const Failure& failure) const;
  // With the headers that let an allowed page read it.
  [[nodiscard]] HttpPiece readable(const HttpRequest& request, HttpPiece piece) const;

  Access access_;
  std::atomic<const ServedModel*> model_ = nullptr;
  HttpServer http_;
};

}  // namespace tandem::server
