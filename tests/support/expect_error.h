#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>

#include "base/error.h"
#include "support/temp_folder.h"

namespace tandem::test {

// Expects a one-line Error that holds every fragment.
inline void expect_error(const std::function<void()>& action, std::initializer_list<std::string_view> fragments) {
  try {
    action();
    ADD_FAILURE() << "no error; expected one with: " << *fragments.begin();
  } catch (const Error& error) {
    const std::string_view message = error.what();
    EXPECT_EQ(message.find('\n'), std::string_view::npos) << message;
    for (const std::string_view fragment : fragments) {
      EXPECT_NE(message.find(fragment), std::string_view::npos) << '"' << fragment << "\" is not in: " << message;
    }
  }
}

}  // namespace tandem::test
