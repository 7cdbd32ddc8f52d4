#pragma once

#include <filesystem>
#include <optional>

#include "checkpoint/config.h"
#include "checkpoint/stored_tensors.h"

namespace tandem {

// A GGUF model, in one file or split. Its tensors and metadata go by GGUF's names, which gguf_description.h
// translates.
class Gguf final : public StoredTensors {
 public:
  // Any of a split model's files stands for all. Checks every header against its file, and reads no weights.
  explicit Gguf(const std::filesystem::path& file);

  [[nodiscard]] Container container() const override { return Container::kGguf; }

  [[nodiscard]] const Config& metadata() const { return *metadata_; }
  // What the model's generation_config.json would say.
  [[nodiscard]] Config generation_config() const;

 private:
  std::optional<Config> metadata_;
};

// The one GGUF model in a folder or in its subfolders, if there is any. Throws if there are several.
std::optional<std::filesystem::path> find_gguf(const std::filesystem::path& folder);

}  // namespace tandem
