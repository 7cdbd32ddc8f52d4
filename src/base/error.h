#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <utility>

namespace tandem {

// A bad file, flag or machine. The message is one line: what is wrong, and what to do.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The client's fault. It gets a 4xx, and no one else notices.
class BadRequest : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <class Exception = Error, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Exception(fmt::format(format, std::forward<Args>(args)...));
}

// For what only a bug in Tandem can break.
inline void ensure(bool holds, const char* invariant) {
  if (!holds) fail<std::logic_error>("internal error, please report it: expected that {}", invariant);
}

}  // namespace tandem
