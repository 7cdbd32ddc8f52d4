#include "backend/cpu/moe.h"

#include <unistd.h>

#include <algorithm>

namespace tandem::cpu {
namespace {

constexpr int kWaveAssignments = 512;
constexpr int kBlockPanels = kBlockColumns / kPanelRows;  // of gate, and of up, that give one block of activations
// Up to this many parts, each worker takes a fixed share of each, which it can read ahead of the call. With more, a
// worker is better off with whole parts, whose activations stay in its cache.
constexpr int kMostSharedParts = 16;

// A part's work comes in pieces: blocks of its width for gate and up, and tiles of rows for down.
int blocks_of(const ExpertSlice& shape) { return shape.down.blocks(); }
int tiles_of(const ExpertSlice& shape) { return ceil_div(shape.down.rows, kTileRows); }

// Of one worker of a group. The shares turn with the expert, so that the larger ones go round.
Range share_of(int pieces, int expert, int worker, int workers) {
  const int turn = (worker + expert) % workers;
  const int first = pieces * turn / workers;
  return {first, pieces * (turn + 1) / workers - first};
}

// Brings weights into a core's second-level cache, until that and its share of the third are full or `stop` holds.
class Warmer {
 public:
  explicit Warmer(const std::function<bool()>& stop) : stop_(stop) {}

  // The first `bytes` of each of some panels. Says whether there is room and time for more.
  bool warm(const Matrix& matrix, Range panels, size_t bytes) {
    constexpr long kBytesPerCheck = 2048;
    for (int panel = panels.first; panel < std::min(panels.end(), matrix.panels()); ++panel) {
      for (size_t offset = 0; offset < bytes; offset += kLineBytes) {
        if (offset % kBytesPerCheck == 0) {
          room_ -= kBytesPerCheck;
          if (room_ < 0 || stop_()) return false;
        }
        __builtin_prefetch(matrix.panel(panel) + offset, 0, 2);
      }
    }
    return true;
  }

 private:
  static long cache_bytes() {
    static const long kBytes = std::max(sysconf(_SC_LEVEL2_CACHE_SIZE), 1L << 19) +
                               std::clamp(sysconf(_SC_LEVEL3_CACHE_SIZE) / sysconf(_SC_NPROCESSORS_CONF), 0L, 4L << 20);
    return kBytes;
  }

  const std::function<bool()>& stop_;
  long room_ = cache_bytes();
};

}  // namespace

size_t ExpertRunner::scratch_bytes(const StepLimits& limits) {
  const size_t inputs = size_t{2} * limits.tokens * limits.hidden;
  const size_t per_assignment = limits.expert_width + static_cast<size_t>(limits.expert_slices) * limits.hidden;
  return sizeof(float) * (inputs + kWaveAssignments * per_assignment);
}

void ExpertRunner::add_experts(const ExpertTable& table, Rows x, const Pick* picks, Rows out) {
  group_by_expert(table, x.count, picks);
  if (groups_.empty()) return;
  usual_tokens_ = static_cast<int>(assignments_.size() / groups_.size());
  encode_inputs(table.shapes[0], x);
  slice_starts_.assign(1, 0);
  for (int slice = 0; slice < table.slice_count; ++slice) {
    slice_starts_.push_back(slice_starts_.back() + round_up(table.shapes[slice].gate.rows, kBlockColumns));
  }

  for (std::span<const Group> rest = groups_; !rest.empty();) {
    size_t taken = 0;
    int count = 0;
    while (taken < rest.size() && count + rest[taken].count <= kWaveAssignments) count += rest[taken++].count;
    const Wave wave{rest.first(taken), rest[0].first, count};
    order_parts(table, wave);
    gate_and_up(table, wave);
    down(table, wave);
    sum(table, wave, out);
    rest = rest.subspan(taken);
  }
}

void ExpertRunner::group_by_expert(const ExpertTable& table, int tokens, const Pick* picks) {
  const std::span all_picks(picks, static_cast<size_t>(tokens) * table.picks);
  const auto slices_of = [&](int expert) { return table.slices + static_cast<size_t>(expert) * table.slice_count; };
  cursors_.assign(table.experts, 0);
  for (const Pick& pick : all_picks) cursors_[pick.expert] += slices_of(pick.expert)->present() ? 1 : 0;

  groups_.clear();
  int total = 0;
  for (int expert = 0; expert < table.experts; ++expert) {
    const int count = cursors_[expert];
    if (count == 0) continue;
    for (int done = 0; done < count; done += kWaveAssignments) {
      groups_.push_back({expert, slices_of(expert), total + done, std::min(kWaveAssignments, count - done)});
    }
    for (int slice = 0; slice < table.slice_count; ++slice) bytes_used_ += table.shapes[slice].bytes();
    cursors_[expert] = total;
    total += count;
  }

  assignments_.resize(total);
  for (int index = 0; index < std::ssize(all_picks); ++index) {
    const Pick& pick = all_picks[index];
    if (slices_of(pick.expert)->present()) assignments_[cursors_[pick.expert]++] = {index / table.picks, pick.weight};
  }
}

void ExpertRunner::encode_inputs(const ExpertSlice& shape, Rows x) {
  const auto encode = [&](Format format, EncodedRows& encoded) {
    encoded.reset(kernels_for(format), x.count, x.width);
    context_.for_each(x.count, x.width, [&](int row) { encoded.encode(row, 0, x.row(row), x.width); });
  };
  encode(shape.gate.format, gate_inputs_);
  if (shape.up.format != shape.gate.format) encode(shape.up.format, up_inputs_);
}

// The tasks of the next two phases follow this order, so each group of workers starts on its own node's memory.
void ExpertRunner::order_parts(const ExpertTable& table, const Wave& wave) {
  parts_.clear();
  part_ends_.clear();
  for (int home = 0; home < homes_.count(); ++home) {
    for (int slice = 0; slice < table.slice_count; ++slice) {
      for (const Group& group : wave.groups) {
        if (homes_.of(group.expert, slice) == home) parts_.push_back({&group, slice});
      }
    }
    part_ends_.push_back(static_cast<int>(parts_.size()));
  }
}

// Calls body(part, piece) in parallel. Where parts are uneven or shared, some tasks are empty.
template <class Pieces, class Body>
void ExpertRunner::for_each_piece(const ExpertTable& table, const Pieces& pieces_of, const Body& body) {
  int most_pieces = 0;
  for (const ExpertSlice& shape : std::span(table.shapes, table.slice_count))
    most_pieces = std::max(most_pieces, pieces_of(shape));
  const auto first_part = [&](int home) { return home == 0 ? 0 : part_ends_[home - 1]; };
  const auto sharers = [&](int home) {
    return part_ends_[home] - first_part(home) <= kMostSharedParts ? workers_of(home) : 1;
  };
  task_ends_.clear();
  for (int home = 0, tasks = 0; home < homes_.count(); ++home)
    task_ends_.push_back(tasks += (part_ends_[home] - first_part(home)) * round_up(most_pieces, sharers(home)));
  context_.pool.parallel_for(task_ends_, [&](int task, int /*worker*/) {
    const auto home = static_cast<int>(std::ranges::upper_bound(task_ends_, task) - task_ends_.begin());
    if (home > 0) task -= task_ends_[home - 1];
    const int parts = part_ends_[home] - first_part(home);
    const int each = ceil_div(most_pieces, sharers(home));
    const Part& part = parts_[first_part(home) + task / each % parts];
    const Range share =
        share_of(pieces_of(table.shapes[part.slice]), part.group->expert, task / each / parts, sharers(home));
    if (task % each < share.count) body(part, share.first + task % each);
  });
}

void ExpertRunner::warm(const ExpertTable& table, std::span<const int> experts, const std::function<bool()>& stop) {
  context_.pool.parallel_for(context_.pool.size(), [&](int task, int worker) {
    if (task != worker) return;  // it was late, and another's cache is of no use to it
    int home = 0;
    while (worker >= workers_of(home)) worker -= workers_of(home++);
    Warmer warmer(stop);
    for (const int expert : experts) {
      for (int slice = 0; slice < table.slice_count; ++slice) {
        if (homes_.of(expert, slice) != home) continue;
        const ExpertSlice& shape = table.shapes[slice];
        const ExpertSlice& weights = table.slices[expert * table.slice_count + slice];
        const Range blocks = share_of(blocks_of(shape), expert, worker, workers_of(home)).times(kBlockPanels);
        const Range tiles = share_of(tiles_of(shape), expert, worker, workers_of(home)).times(kTilePanels);
        if (!warmer.warm(weights.gate, blocks, shape.gate.panel_bytes) ||
            !warmer.warm(weights.up, blocks, shape.up.panel_bytes) ||
            !warmer.warm(weights.down, tiles, shape.down.panel_bytes))
          return;
      }
    }
  });
}

void ExpertRunner::gate_and_up(const ExpertTable& table, const Wave& wave) {
  const Kernels& kernels = context_.kernels;
  activations_.reset(kernels_for(table.shapes[0].down.format), wave.count, slice_starts_.back());
  for_each_piece(table, blocks_of, [&](const Part& part, int block) {
    const int slice = part.slice;
    const Group& group = *part.group;
    const ExpertSlice& weights = group.slices[slice];
    const bool one_tile = weights.gate.has_panels_like(weights.up);
    const int rows = std::min(kBlockColumns, weights.gate.rows - block * kBlockColumns);

    Tile tile;
    Tile up_tile;
    add_panels(tile, weights.gate, block * kBlockPanels, kBlockPanels);
    add_panels(one_tile ? tile : up_tile, weights.up, block * kBlockPanels, kBlockPanels);
    TileSums sums;
    TileSums up_sums;
    for (int first = group.first; first < group.first + group.count; first += kTileTokens) {
      const auto multiply = [&](Format format, Tile& panels, EncodedRows& inputs, TileSums& result) {
        panels.tokens = std::min(kTileTokens, group.first + group.count - first);
        for (int i = 0; i < panels.tokens; ++i) panels.inputs[i] = inputs.at(assignments_[first + i].token);
        kernels_for(format).multiply(panels, result);
      };
      multiply(weights.gate.format, tile, gate_inputs_, sums);
      if (!one_tile) {
        multiply(weights.up.format, up_tile, weights.up.format == weights.gate.format ? gate_inputs_ : up_inputs_,
                 up_sums);
      }
      for (int i = 0; i < tile.tokens; ++i) {
        float* gate = sums.of[i];
        kernels.swiglu(gate, one_tile ? gate + rows : up_sums.of[i], table.swiglu_limit, rows, gate);
        activations_.encode(first + i - wave.first, slice_starts_[slice] + block * kBlockColumns, gate, rows);
      }
    }
  });
}

void ExpertRunner::down(const ExpertTable& table, const Wave& wave) {
  const size_t hidden = table.shapes[0].down.rows;
  outputs_.resize(std::max(outputs_.size(), hidden * wave.count * table.slice_count));
  for_each_piece(table, tiles_of, [&](const Part& part, int piece) {
    const int slice = part.slice;
    const Group& group = *part.group;
    const Matrix& weights = group.slices[slice].down;
    const int first_row = piece * kTileRows;

    Tile tile;
    add_panels(tile, weights, first_row / kPanelRows, kTilePanels);
    tile.blocks = table.shapes[slice].down.blocks();
    TileSums sums;
    for (int done = 0; done < group.count; done += kTileTokens) {
      const int first = group.first + done - wave.first;
      tile.tokens = std::min(kTileTokens, group.count - done);
      for (int i = 0; i < tile.tokens; ++i) tile.inputs[i] = activations_.at(first + i, slice_starts_[slice]);
      kernels_for(weights.format).multiply(tile, sums);
      for (int i = 0; i < tile.tokens; ++i) {
        std::copy_n(sums.of[i], tile.panel_count * kPanelRows,
                    &outputs_[(slice * wave.count + first + i) * hidden + first_row]);
      }
    }
  });
}

void ExpertRunner::sum(const ExpertTable& table, const Wave& wave, Rows out) {
  const size_t hidden = out.width;
  const int run = round_up(ceil_div(out.width, context_.pool.size()), kTileRows);
  context_.pool.parallel_for(ceil_div(out.width, run), [&](int task, int /*worker*/) {
    const int column = task * run;
    for (int index = 0; index < wave.count; ++index) {
      const Assignment& assignment = assignments_[wave.first + index];
      for (int slice = 0; slice < table.slice_count; ++slice) {
        context_.kernels.add_scaled(&outputs_[(slice * wave.count + index) * hidden + column], assignment.weight,
                                    std::min(run, out.width - column), out.row(assignment.token) + column);
      }
    }
  });
}

}  // namespace tandem::cpu
