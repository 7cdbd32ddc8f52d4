#pragma once

#include <memory>

#include "checkpoint/checkpoint.h"

namespace tandem {

// The base of a checkpoint that behaves like another, apart from what it overrides.
class ForwardingCheckpoint : public Checkpoint {
 public:
  explicit ForwardingCheckpoint(std::unique_ptr<Checkpoint> inner) : inner_(std::move(inner)) {}

  const TensorInfo* find(const TensorSpec& published) override { return inner_->find(published); }
  void read(const TensorInfo& tensor, uint64_t offset, std::span<std::byte> destination) const override {
    inner_->read(tensor, offset, destination);
  }
  void require_unchanged() const override { inner_->require_unchanged(); }
  [[nodiscard]] std::vector<FileVersion> file_versions() const override { return inner_->file_versions(); }
  [[nodiscard]] bool contains(const std::string& name) const override { return inner_->contains(name); }
  [[nodiscard]] std::string stored_name(const std::string& published) const override {
    return inner_->stored_name(published);
  }
  [[nodiscard]] Container container() const override { return inner_->container(); }
  [[nodiscard]] std::vector<std::string> unused() const override { return inner_->unused(); }
  [[nodiscard]] std::string location() const override { return inner_->location(); }

 private:
  std::unique_ptr<Checkpoint> inner_;
};

}  // namespace tandem
