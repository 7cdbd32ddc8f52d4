#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "checkpoint/config.h"
#include "checkpoint/stored_tensors.h"

namespace tandem {

// A GGUF model, in one file or split. Its tensors and metadata go by GGUF's names, which description.h
// translates.
class Gguf final : public StoredTensors {
 public:
  // Any of a split model's files stands for all. Checks every header against its file, and reads no weights.
  explicit Gguf(const std::filesystem::path& file);
  // From files that are not on this machine, for planning. It keeps no vocabulary.
  Gguf(const std::string& location, std::vector<std::unique_ptr<ByteSource>> parts);

  [[nodiscard]] Container container() const override { return Container::kGguf; }

  [[nodiscard]] const Config& metadata() const { return *metadata_; }
  // What the model's generation_config.json would say.
  [[nodiscard]] Config generation_config() const;

 private:
  void add_part(const ByteSource& part, size_t index, size_t parts);

  std::vector<std::unique_ptr<ByteSource>> remote_parts_;
  std::optional<Config> metadata_;
};

}  // namespace tandem
