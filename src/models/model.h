#pragma once

#include "layers/vocabulary.h"

namespace tandem {

// Predicts the token after next, from the model's state at a position and the token that follows it. It has attention
// state of its own, and so must see every position.
class DraftHead {
 public:
  virtual ~DraftHead() = default;

  // Each row's token is the one after its position. Its state is row `source_rows[i]` of the latest pass, which was the
  // model's or the head's own. Unless it `predicts`, it only stores its attention state. Returns what Model::finish()
  // does.
  virtual Rows run(const Pass& pass, const int32_t* source_rows, bool predicts) const = 0;
  // Whether a snapshot holds any of its state.
  [[nodiscard]] virtual bool is_in_snapshots() const = 0;
};

// One rank's layers. Their weights, caches and activations belong to the ModelParts that it was built with.
class Model {
 public:
  virtual ~Model() = default;

  // A step goes through these three in turn. Each ends with the norm that the next one's input needs, as that shares a
  // kernel with the residual's update. So finish() only returns [tokens, hidden], ready for the LM head.
  virtual void embed(const Pass& pass) const = 0;
  virtual void run_layer(const Pass& pass, int layer) const = 0;
  [[nodiscard]] virtual Rows finish(const Pass& pass) const = 0;

  [[nodiscard]] virtual int layers() const = 0;
  [[nodiscard]] virtual const Vocabulary& vocabulary() const = 0;
  // Null unless the parts want one, and the checkpoint has it.
  [[nodiscard]] virtual const DraftHead* draft_head() const = 0;
};

}  // namespace tandem
