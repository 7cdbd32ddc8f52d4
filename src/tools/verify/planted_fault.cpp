#include "tools/verify/planted_fault.h"

#include <algorithm>

#include "checkpoint/forwarding.h"

namespace tandem {
namespace {

class FaultyCheckpoint final : public ForwardingCheckpoint {
 public:
  FaultyCheckpoint(std::unique_ptr<Checkpoint> sound, std::string prefix, uint64_t bytes, bool& found)
      : ForwardingCheckpoint(std::move(sound)), prefix_(std::move(prefix)), bytes_(bytes), found_(found) {}

  const TensorInfo* find(const TensorSpec& published) override {
    const TensorInfo* tensor = ForwardingCheckpoint::find(published);
    if (tensor != nullptr && tensor->name.starts_with(prefix_)) found_ = true;
    return tensor;
  }
  void read(const TensorInfo& tensor, uint64_t offset, std::span<std::byte> destination) const override {
    ForwardingCheckpoint::read(tensor, offset, destination);
    if (tensor.name.starts_with(prefix_) && offset < bytes_)
      std::fill_n(destination.begin(), std::min<uint64_t>(destination.size(), bytes_ - offset), std::byte{0});
  }

 private:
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
