#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/file.h"

namespace tandem {

struct TensorInfo {
  std::string name;
  std::string dtype;  // as safetensors spells it: "BF16", "F8_E4M3", "I8"
  std::vector<int64_t> shape;
  std::string file;  // for messages
};

struct StoredTensor {
  TensorInfo info;
  uint64_t offset;  // from the start of its file
  uint64_t bytes;
};

// Each lays the routed experts out in its own way.
enum class Container : uint8_t { kSafetensors, kGguf, kConverted, kDummy };

// A tensor as the model's publisher ships it, and what made-up values for it should look like.
struct TensorSpec {
  enum class Fill : uint8_t {
    kCentred,      // random, mean 0, RMS `magnitude`
    kPositive,     // random, within a factor of two of `magnitude`: norm weights and scales
    kAnyBits,      // random bytes: packed codes
    kDistinctIds,  // each row holds different integers below `magnitude`
  };

  std::string name;
  std::string dtype;
  std::vector<int64_t> shape;
  Fill fill = Fill::kCentred;
  float magnitude = 1;
  bool stays_in_file = false;  // it is never loaded, and a few rows are read for each token
};

// Named tensors. Looking one up touches headers only.
class Checkpoint {
 public:
  virtual ~Checkpoint() = default;

  // The tensor named `published.name`, whose dtype and shape the caller checks, or null if there is none.
  // The result lives as long as the checkpoint.
  virtual const TensorInfo* find(const TensorSpec& published) = 0;

  // Dummy weights contain nothing, though they find everything.
  [[nodiscard]] virtual bool contains(const std::string& name) const = 0;
  // What the files call a published tensor.
  [[nodiscard]] virtual std::string stored_name(const std::string& published) const { return published; }
  [[nodiscard]] virtual Container container() const = 0;

  // The names that find() was never asked for, sorted.
  [[nodiscard]] virtual std::vector<std::string> unused() const = 0;

  // Copies bytes of a tensor that find() returned. Safe from many threads at once.
  virtual void read(const TensorInfo& tensor, uint64_t offset, std::span<std::byte> destination) const = 0;

  // Throws if a file has been written to, replaced or removed since its header was read. read() checks the file that
  // it reads from, and this checks all of them, for the end of loading.
  virtual void require_unchanged() const {}
  // Of the files, as they were when their headers were read.
  [[nodiscard]] virtual std::vector<FileVersion> file_versions() const { return {}; }

  // The folder or file, for messages.
  [[nodiscard]] virtual std::string location() const = 0;
};

}  // namespace tandem
