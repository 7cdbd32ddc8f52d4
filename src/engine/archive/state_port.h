#pragma once

#include <span>
#include <string>

#include "engine/scheduler/scheduler.h"
#include "engine/startup/instance.h"

namespace tandem {

// Copies pages and snapshots out of the prefix cache and into it, between steps, on the engine's thread. A page's or
// snapshot's bytes are those of each rank in turn. It is named by the tokens up to its end.
class StatePort {
 public:
  enum class Kind : uint8_t { kPage, kSnapshot };

  StatePort(Instance& instance, Scheduler& scheduler);

  // All that the state of given tokens depends on, but for rounding.
  [[nodiscard]] const std::string& identity() const { return identity_; }
  // 0 for the snapshots of a model that needs none.
  [[nodiscard]] size_t bytes(Kind kind) const { return kind == Kind::kPage ? page_bytes_ : snapshot_bytes_; }
  [[nodiscard]] PrefixCache& cache() { return scheduler_.cache(); }

  // False if the cache no longer has it.
  bool copy_out(Kind kind, const std::string& salt, std::span<const int32_t> tokens, std::span<std::byte> to);
  // False if the cache lacks the pages before it, or room.
  bool copy_in(Kind kind, const std::string& salt, std::span<const int32_t> tokens, std::span<std::byte> from);

 private:
  enum class Direction : uint8_t { kOut, kIn };
  void copy(StatePlace place, Direction direction, std::span<std::byte> outside);

  Instance& instance_;
  Scheduler& scheduler_;
  std::string identity_;
  size_t page_bytes_ = 0;
  size_t snapshot_bytes_ = 0;
};

}  // namespace tandem
