#pragma once

#include <array>
#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "experts/disk_reader.h"

namespace tandem {

// Seconds for each byte of an expert.
struct PipeCosts {
  double link = 1 / 40e9;
  double cpu = 1 / 100e9;  // times cpu_work()
};

// What an expert with this many tokens costs the CPU, where reading it costs 1.
inline double cpu_work(int tokens) { return 1 + tokens / 16.0; }

// How many of the first experts to upload so that link and CPU finish together. `tokens` is in descending order, and
// the link has `backlog` experts to carry first.
int balance_pipes(std::span<const int> tokens, double backlog, const PipeCosts& costs);
// The same for experts that are not pinned. Staging many of them holds up the thread that queues them, so the CPU's
// share cannot be counted on to run meanwhile. An expert is then uploaded only if that is faster than computing it.
int count_worth_staging(std::span<const int> tokens, const PipeCosts& costs);

// Shares a prefill step's misses between the CPU and the GPU. An upload costs the same for any number of tokens, while
// the CPU's time grows with them. So experts with many tokens are uploaded, and the CPU computes those with few. Both
// are timed as they work, to place the cut where they finish together.
//
// The borrowed staging memory is cut into lanes of a few experts each. The GPU computes one lane while later ones
// arrive. The uploader owns each lane's table.
class PrefillUploader {
 public:
  static constexpr int kLanes = H2dLink::kLanes - 3;

  struct Options {
    std::optional<double> share;  // of the missed experts to upload, whatever the timings
    bool learn = true;            // without it, the same batch is always split in the same way
  };

  // `staging` is GPU memory that is free during such steps, for at least kLanes experts.
  PrefillUploader(const ExpertStore& store, Backend& gpu, std::span<std::byte> staging, Options options);

  void begin_step(int tokens, int first_layer);
  // A step that stops early may leave uploads under way, which later operations must then wait for.
  void end_step();

  // Whether the layer's rows are worth sending to the CPU. If not, share_out() uploads all of its misses.
  [[nodiscard]] bool cpu_helps(int layer) { return experience_of(layer).cpu_helps; }
  // Issues the GPU's share of a layer's misses, and returns the table of the CPU's. `counts` is tokens by expert.
  // Whatever `disk` delivers is uploaded too. It may be null.
  ExpertTable share_out(int layer, const std::vector<int>& counts, DiskReader* disk, Rows x, const Pick* picks,
                        Rows out);
  // How long the CPU took over that table.
  void note_cpu_seconds(double seconds);

 private:
  // The experts of one upload.
  struct Shipment {
    int lane;
    std::vector<int> experts;
  };
  // What earlier steps have measured. There is one for each power of two of the batch's size.
  struct Experience {
    PipeCosts costs;
    int uploaded = 0;       // in the latest layer
    bool cpu_helps = true;  // as judged there
  };

  Experience& experience_of(int layer);
  [[nodiscard]] std::vector<int> misses_by_count(int layer, const std::vector<int>& counts) const;
  int choose_count(int layer, const std::vector<int>& experts, const std::vector<int>& counts);
  [[nodiscard]] bool outweighs_rows(int layer, size_t cpu_experts, Rows x) const;
  // From RAM, unless `packed` says where each lies.
  Shipment ship(int layer, std::span<const int> experts, std::span<const std::byte* const> packed = {});
  void compute(int layer, const Shipment& shipment, const std::vector<int>& counts, Rows x, const Pick* picks,
               Rows out);
  void ship_ahead(int layer);

  const ExpertStore& store_;
  Backend& gpu_;
  std::span<std::byte> staging_;
  Options options_;
  size_t slot_bytes_;
  size_t lane_experts_;
  size_t table_entries_;
  Array<ExpertSlice> lane_tables_;
  size_t staged_table_count_;  // more than can be waiting for upload at once
  Array<ExpertSlice> staged_tables_;
  size_t shipments_ = 0;

  int tokens_ = 0;
  std::array<Experience, 16> pinned_by_size_;
  std::array<Experience, 16> staged_by_size_;
  Experience* experience_ = nullptr;             // of the latest layer
  std::vector<std::vector<int>> latest_counts_;  // by layer
  std::deque<Shipment> shipped_;                 // and not yet computed
  std::vector<ExpertSlice> cpu_slices_;
  double cpu_work_bytes_ = 0;
};

}  // namespace tandem
