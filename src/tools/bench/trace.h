#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace tandem {

// A recording of a real router's picks: a line of JSON for each token, whose "layers" holds a list of ids for each
// layer. Token id t replays the trace's token t. The ids after those, for prompts, get uniformly random picks.
class RoutingTrace {
 public:
  static constexpr int kPromptIds = 8192;

  explicit RoutingTrace(const std::filesystem::path& file);

  [[nodiscard]] int tokens() const { return static_cast<int>(picks_.size()); }

  // As ForcedTables::picks. If the trace picks more experts than the model, a seeded subset is kept. Layers beyond the
  // trace's reuse its layers, with the ids shifted.
  [[nodiscard]] std::vector<int32_t> table(int layer, int experts, int picks) const;

 private:
  std::string file_;
  std::vector<std::vector<std::vector<int32_t>>> picks_;  // [token][layer]
};

// Guesses for a table of picks: those picks in a seeded order, each replaced by an expert that its token does not pick
// unless it falls within the right share.
std::vector<int32_t> guesses_for(const std::vector<int32_t>& table, int layer, int experts, int picks,
                                 double right_share);

}  // namespace tandem
