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
  [[nodiscard]] std::unique_ptr<HttpReply> answer(const HttpRequest& request, Waker wake) const;

  Access access_;
  std::atomic<const ServedModel*> model_ = nullptr;
  HttpServer http_;
};

}  // namespace tandem::server
