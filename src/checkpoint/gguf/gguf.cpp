#include "checkpoint/gguf/gguf.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "checkpoint/gguf/file_names.h"
#include "checkpoint/gguf/header.h"

namespace tandem {

Gguf::Gguf(const std::filesystem::path& file) : StoredTensors(file) {
  const std::vector<std::string> parts = gguf_parts(file.string());
  for (size_t index = 0; index < parts.size(); ++index) {
    if (std::error_code error; !std::filesystem::exists(parts[index], error))
      fail("{} is missing; finish the download", parts[index]);
    add_part(open(parts[index]), index, parts.size());
  }
}

Gguf::Gguf(const std::string& location, std::vector<std::unique_ptr<ByteSource>> parts)
    : StoredTensors(location), remote_parts_(std::move(parts)) {
  for (size_t index = 0; index < remote_parts_.size(); ++index)
    add_part(*remote_parts_[index], index, remote_parts_.size());
}

void Gguf::add_part(const ByteSource& part, size_t index, size_t parts) {
  nlohmann::json keys = nlohmann::json::object();
  add(part, read_gguf_header(part, keys));
  if (!remote_parts_.empty()) {
    for (const char* large : {"tokens", "merges", "scores", "token_type"})
      keys.erase(std::string("tokenizer.ggml.") + large);
  }

  const Config own = Config::of(std::move(keys), part.name());
  const size_t number = own.integer("split.no", 0, UINT16_MAX, 0);
  const size_t count = std::max(1, own.integer("split.count", 0, UINT16_MAX, 1));
  if (number != index || count != parts) {
    fail("{} is part {} of {}; give the parts their published names, which end like -00001-of-{:05}.gguf", part.name(),
         number + 1, count, count);
  }
  if (index == 0) metadata_ = own;
  if (index + 1 < parts) return;
  const size_t listed = metadata().integer("split.tensors.count", 0, INT32_MAX, 0);
  if (listed != 0 && listed != names().size()) {
    fail("{} announces {} tensors, but its parts hold {}; download all parts of one upload", location(), listed,
         names().size());
  }
}

}  // namespace tandem
