#include "tools/bench/cold_tables.h"

#include <array>
#include <map>
#include <mutex>
#include <shared_mutex>

#include "base/error.h"
#include "checkpoint/forwarding.h"

namespace tandem {
namespace {

constexpr size_t kBlockBytes = 4096;

class ColdTables final : public ForwardingCheckpoint {
 public:
  ColdTables(std::unique_ptr<Checkpoint> weights, const std::filesystem::path& file)
      : ForwardingCheckpoint(std::move(weights)), file_(file), blocks_(file_.size() / kBlockBytes) {
    if (blocks_ < 2) fail("{} is too small to stand in for a table; give --table-file a large file", file_.name());
  }

  const TensorInfo* find(const TensorSpec& published) override {
    const TensorInfo* tensor = ForwardingCheckpoint::find(published);
    const std::unique_lock lock(mutex_);
    if (published.stays_in_file) first_blocks_[tensor] = std::hash<std::string>{}(published.name) % blocks_;
    return tensor;
  }

  void read(const TensorInfo& tensor, uint64_t offset, std::span<std::byte> destination) const override {
    ForwardingCheckpoint::read(tensor, offset, destination);
    const std::shared_lock lock(mutex_);
    const auto found = first_blocks_.find(&tensor);
    if (found == first_blocks_.end()) return;
    const UncachedReads uncached;
    std::array<std::byte, 2 * kBlockBytes> blocks;
    const bool straddles = offset % kBlockBytes + destination.size() > kBlockBytes;
    file_.read((found->second + offset / kBlockBytes) % (blocks_ - 1) * kBlockBytes,
               std::span(blocks).first(straddles ? blocks.size() : kBlockBytes));
  }

 private:
  File file_;
  uint64_t blocks_;
  mutable std::shared_mutex mutex_;
  std::map<const TensorInfo*, uint64_t> first_blocks_;
};

}  // namespace

std::unique_ptr<Checkpoint> with_cold_tables(std::unique_ptr<Checkpoint> weights, const std::filesystem::path& file) {
  return std::make_unique<ColdTables>(std::move(weights), file);
}

}  // namespace tandem
