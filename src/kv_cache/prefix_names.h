#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tandem {

// Names the files of one model's prefixes. A name is a hash of all that the page's contents depend on, so a file is
// never looked for by anything that would compute it differently.
class PrefixNames {
 public:
  // `identity` describes the weights, the config and the layout of the state.
  explicit PrefixNames(std::string_view identity);

  // How all of its names begin.
  [[nodiscard]] std::string stem() const;
  // For each full page of the tokens, without an extension.
  [[nodiscard]] std::vector<std::string> of_pages(const std::string& salt, std::span<const int32_t> tokens) const;

 private:
  std::string model_hash_;
};

}  // namespace tandem
