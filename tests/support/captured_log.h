#pragma once

#include <unistd.h>

#include <cstdio>
#include <string>

#include "base/log.h"

namespace tandem::test {

// What is logged, at the level info and above, while it lives.
class CapturedLog {
 public:
  CapturedLog() {
    dup2(fileno(file_), STDERR_FILENO);
    log::set_level(log::Level::kInfo);
  }
  CapturedLog(const CapturedLog&) = delete;
  CapturedLog& operator=(const CapturedLog&) = delete;
  ~CapturedLog() {
    log::set_level(log::Level::kWarning);
    dup2(original_, STDERR_FILENO);
    close(original_);
    std::fclose(file_);
  }

  [[nodiscard]] std::string text() const {
    std::string text(size_t{1} << 20, '\0');
    const ssize_t count = pread(fileno(file_), text.data(), text.size(), 0);
    text.resize(count < 0 ? 0 : count);
    return text;
  }

 private:
  std::FILE* file_ = std::tmpfile();
  int original_ = dup(STDERR_FILENO);
};

}  // namespace tandem::test
