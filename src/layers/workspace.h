#pragma once

#include <map>
#include <string>
#include <vector>

#include "backend/backend.h"

namespace tandem {

// One rank's FP32 activation buffers, each [most tokens of a step, width]. Declarations of the same name share one
// buffer, as wide as the widest of them, so a value lasts only until the next block that uses the name.
class Workspace {
  struct Region {
    int stride = 0;
    float* data = nullptr;
    bool carried = false;
    int most_rows = INT32_MAX;
  };

 public:
  // A handle to a buffer, valid once the workspace is allocated. Calling it gives [the step's tokens, width].
  class Activation {
   public:
    Activation() = default;
    Activation(const Region& region, int width) : region_(&region), width_(width) {}

    [[nodiscard]] Rows operator()(const Step& step) const {
      return {region_->data, step.count, width_, region_->stride};
    }
    // The same memory as a packed array of another type, without the rows' stride.
    template <class T>
    [[nodiscard]] T* as() const {
      return reinterpret_cast<T*>(region_->data);
    }

   private:
    const Region* region_ = nullptr;
    int width_ = 0;
  };

  // `width` floats for each token.
  Activation declare(const std::string& name, int width);
  // The same for a value that one layer hands to a later one. A step that pauses between layers keeps only these.
  Activation declare_carried(const std::string& name, int width);
  // The same for a value that only short steps have.
  Activation declare_short(const std::string& name, int width);

  // The first `tokens` rows of each carried buffer, at their whole stride. Before allocate(), only their sizes count.
  [[nodiscard]] std::vector<Rows> carried(int tokens) const;

  // Rows [first, end) of each buffer that has them, likewise.
  [[nodiscard]] std::vector<Rows> rows(int first, int end) const;

  [[nodiscard]] int widest() const;
  [[nodiscard]] size_t bytes(int tokens) const;
  void allocate(Backend& backend, int tokens);

 private:
  std::map<std::string, Region> regions_;
  Buffer memory_;
};

using Activation = Workspace::Activation;

}  // namespace tandem
