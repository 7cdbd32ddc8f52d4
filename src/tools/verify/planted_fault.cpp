#include "tools/verify/planted_fault.h"

#include <algorithm>

namespace tandem {
namespace {

class FaultyCheckpoint final : public Checkpoint {
 public:
  FaultyCheckpoint(std::unique_ptr<Checkpoint> sound, std::string prefix, uint64_t bytes, bool& found)
      : sound_(std::move(sound)), prefix_(std::move(prefix)), bytes_(bytes), found_(found) {}

  const TensorInfo* find(const TensorSpec& published) override {
    const TensorInfo* tensor = sound_->find(published);
    if (tensor != nullptr && tensor->name.starts_with(prefix_)) found_ = true;
    return tensor;
  }
  void read(const TensorInfo& tensor, uint64_t offset, std::span<std::byte> destination) const override {
    sound_->read(tensor, offset, destination);
    if (tensor.name.starts_with(prefix_) && offset < bytes_)
      std::fill_n(destination.begin(), std::min<uint64_t>(destination.size(), bytes_ - offset), std::byte{0});
  }

  void require_unchanged() const override { sound_->require_unchanged(); }
  [[nodiscard]] bool contains(const std::string& name) const override { return sound_->contains(name); }
  [[nodiscard]] std::string stored_name(const std::string& published) const override {
    return sound_->stored_name(published);
  }
  [[nodiscard]] Container container() const override { return sound_->container(); }
  [[nodiscard]] std::vector<std::string> unused() const override { return sound_->unused(); }
  [[nodiscard]] std::string location() const override { return sound_->location(); }

 private:
  std::unique_ptr<Checkpoint> sound_;
  std::string prefix_;
  uint64_t bytes_;
  bool& found_;
};

}  // namespace

void plant_fault(ModelSources& sources, const std::string& prefix, uint64_t bytes, bool& found) {
  for (std::unique_ptr<Checkpoint>* checkpoint : {&sources.weights, &sources.experts}) {
    if (*checkpoint) *checkpoint = std::make_unique<FaultyCheckpoint>(std::move(*checkpoint), prefix, bytes, found);
  }
}

}  // namespace tandem
