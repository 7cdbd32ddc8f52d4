#pragma once

#include <memory>

#include "base/file.h"
#include "checkpoint/checkpoint.h"
#include "hub/client.h"

namespace tandem {

// The tensors of a repository's safetensors files, of which only the headers are fetched.
std::unique_ptr<Checkpoint> open_hub_headers(const HubClient& hub, const std::string& commit,
                                             const std::vector<std::string>& files);

// A file that is read from the hub, range by range.
std::unique_ptr<ByteSource> open_hub_file(const HubClient& hub, const std::string& commit, const std::string& file);

}  // namespace tandem
