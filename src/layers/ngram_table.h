#pragma once

#include <functional>
#include <memory>

#include "backend/backend.h"
#include "base/blocking_pool.h"
#include "kv_cache/segment.h"
#include "layers/ngram_hash.h"
#include "weights/stored_table.h"

namespace tandem {

// Brings a step's rows of an n-gram table from its files to the back end. They depend on token ids alone, so threads
// read them while the layers before the table run. The system's page cache keeps the common ones.
class NgramTable {
 public:
  struct Spec {
    int layer = 0;         // before which the rows are needed
    int ngram_tokens = 0;  // of the longest
    int heads = 0;
    int64_t own_rows = 0;  // a stored table may hold several layers'
    // May read the model's files, and so is called only once the model is to run.
    std::function<NgramHash()> make_hash;
  };

  NgramTable(StoredTable stored, Spec spec) : stored_(std::move(stored)), spec_(std::move(spec)) {}

  [[nodiscard]] int layer() const { return spec_.layer; }
  // Of a token's rows together.
  [[nodiscard]] int width() const { return spec_.heads * stored_.columns(); }
  [[nodiscard]] double file_bytes() const { return static_cast<double>(spec_.own_rows) * stored_.row_bytes(); }
  [[nodiscard]] size_t ram_bytes(int tokens) const { return sizeof(float) * width() * tokens; }

  // For steps of up to that many tokens.
  void allocate(Backend& backend, int tokens);
  void start_reading(std::span<const Segment> segments);
  // An operation, which waits for the reading. `out` is [tokens, width()], with no gaps between its rows.
  void fetch(Backend& backend, Rows out) const;

 private:
  StoredTable stored_;
  Spec spec_;
  NgramHash hash_;
  std::vector<int64_t> rows_;  // [tokens, heads]
  Array<float> staged_;
  std::unique_ptr<BlockingPool> readers_;
};

}  // namespace tandem
