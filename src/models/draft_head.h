#pragma once

#include "layers/vocabulary.h"

namespace tandem {

// What a pass runs. In a draft head's, each row has a *source row*.
enum class PassKind : uint8_t {
  kModel,
  // MTP. A row's token is the one after its position, and its source holds the state at that position. It must see
  // every position in turn, to store its own attention state.
  kMtpFromLatestPass,  // the model's or its own
  kMtpFromParked,      // see DraftHead::parked_row()
  // DSpark. Each segment of a block pass is a sequence's last token and then noise, and the pass keeps all its logits.
  kBlock,
  kMarkov,  // finishes its source's logits, given the token before them
};
inline constexpr int kPassKinds = 5;

// Guesses a model's next tokens from its states: an MTP layer or DSpark.
class DraftHead {
 public:
  struct Traits {
    const char* name;
    int block = 0;  // the rows of a segment in a block pass; 0 for MTP
    int32_t noise_token = 0;
    bool is_in_snapshots = false;  // of the state that its own passes write
  };

  virtual ~DraftHead() = default;
  [[nodiscard]] virtual Traits traits() const = 0;
  [[nodiscard]] virtual const Vocabulary& vocabulary() const = 0;

  // In the model's pass, with the residuals as they enter each layer after the first, and then the LM head.
  virtual void watch(const Pass& pass, int layer, Rows residuals) const = 0;
  // Returns what Model::finish() does. Unless it `predicts`, MTP only stores its attention state.
  virtual Rows run(const Pass& pass, PassKind kind, const int32_t* source_rows, bool predicts) const = 0;

  // MTP keeps the model's states of each sequence's latest kParkedRows, so that it can catch up with several at once.
  static constexpr int kParkedRows = 2 * kMostTentativeRows;
  [[nodiscard]] virtual int32_t parked_row(int /*slot*/, int /*position*/) const { return 0; }
  // DSpark's term of the logits for a Markov pass.
  virtual void score_transitions(const Pass& /*pass*/, Rows /*logits*/) const {}
};

}  // namespace tandem
