#pragma once

#include <optional>
#include <string>

#include "layers/mlp.h"

namespace tandem {

struct RouterSpec {
  std::string module;                         // the matrix [experts, hidden]
  Router rule;                                // its pointers are set in forward(), from the two arrays below
  DeviceArray<const float> bias;              // optional: [experts]
  DeviceArray<const int32_t> picks_by_token;  // optional: [vocabulary, picks], which replace the top-k
  Storage storage;
};

// A router, routed experts, and optionally a shared expert that every token passes through. The routed experts belong
// to the ExpertStore, and may run on the CPU while the GPU runs the shared one. A rank holds a range of every expert's
// width, and the whole router.
class Moe final : public Block {
 public:
  Moe(ModelParts& parts, RouterSpec router, ExpertLayer experts, std::optional<Mlp> shared = {});

  void forward(const Pass& pass, Rows x, Rows out) const override;
  [[nodiscard]] bool wants_to_guess(const Pass& pass) const override;
  void guess(const Pass& pass, Rows x) const override;

 private:
  void route(const Pass& pass, Rows x, const int32_t* picks_by_token, Rows logits, Pick* picks) const;

  RouterSpec router_;
  const Matrix& router_weights_;
  std::optional<Mlp> shared_;
  std::optional<int> layer_;  // index in the ExpertStore; empty if the experts are too narrow to give this rank a range
  Activation logits_;         // [tokens, experts]
  Activation picks_;          // [tokens, picks] of Pick
  Activation guess_logits_;
  Activation guesses_;
  DeviceArray<const int32_t> guesses_by_token_;  // optional, like RouterSpec::picks_by_token
};

}  // namespace tandem
