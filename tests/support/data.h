#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>

namespace tandem::test {

// Published test data is not part of the repository. A test that does not find its file reports a skip.
inline std::filesystem::path outside_data(const std::string& relative) {
  const char* root = std::getenv("TANDEM_TEST_DATA");
  return std::filesystem::path(root != nullptr ? root : TANDEM_SOURCE_DIR "/../shared/data") / relative;
}

inline std::string read_file(const std::filesystem::path& path) {
  std::ostringstream content;
  content << std::ifstream(path, std::ios::binary).rdbuf();
  return content.str();
}

}  // namespace tandem::test
