#pragma once

#include <gtest/gtest.h>

#include <iomanip>
#include <sstream>
#include <string>
#include <vector>

#include "cli/flag_parser.h"
#include "cli/settings.h"

namespace tandem::test {

using Names = std::vector<std::string>;

// Words are split as by a shell that knows only single quotes.
inline Settings parse(const std::string& line, Command command = Command::kServe) {
  std::istringstream stream(line);
  std::vector<std::string> words;
  for (std::string word; stream >> std::quoted(word, '\'');) words.push_back(word);
  return parse_settings(command, words);
}

// Empty if the line is taken.
inline std::string refusal_of(const std::string& line) {
  try {
    parse(line);
    return "";
  } catch (const UsageError& error) {
    return error.what();
  }
}

inline void expect_refusal(const std::string& line, std::string_view expected) {
  const std::string refusal = refusal_of(line);
  EXPECT_NE(refusal.find(expected), std::string::npos) << line << " gave: " << refusal;
}

}  // namespace tandem::test
